"""The comparison finds a family's faults, and raises no false alarm."""

from dataclasses import is_dataclass, replace

import pytest
import torch

from harness.models.checkpoints import edit_weights, save_checkpoint, tiny_model
from tests.worker.models.families.published import PUBLISHED
from tests.worker.models.families.test_published import save_as_published
from tokenloom_worker import resources
from tokenloom_worker.loading.layer_check import compare
from tokenloom_worker.loading.layer_check.outcome import Verdict
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.spec import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    ExpertSpec,
    LayerInputsSpec,
    MlpSpec,
    RopeSpec,
    RouterSpec,
)

WITH_VISION = ("Devstral-Small-2", "GLM-4.5V", "Qwen3.5-122B-A10B", "gemma-4-E2B")
ALTERNATING = ["sliding_attention", "full_attention"]
FACTORS = {"short_factor": [1.0] * 5, "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0]}
VALUES = {
    "gemma3_text": {
        "num_hidden_layers": 4,
        "layer_types": ALTERNATING * 2,
        "sliding_window": 1024,
        "max_position_embeddings": 8192,
    },
    "gemma4": {"num_hidden_layers": 6, "layer_types": ALTERNATING * 3},
    "phi3": {
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4} | FACTORS,
    },
}


def save(folder, family, **values):
    return save_checkpoint(folder, tiny_model(family, **VALUES.get(family, {}) | values))


def changed(part, kind, fields):
    """A spec in which each part of that kind has the fields that `fields(part)` gives."""
    if isinstance(part, kind):
        return replace(part, **fields(part))
    if is_dataclass(part) and hasattr(part, "__dict__"):
        return replace(part, **{k: changed(v, kind, fields) for k, v in vars(part).items()})
    return tuple(changed(item, kind, fields) for item in part) if type(part) is tuple else part


def swapped(part):
    return {"gate": part.up, "up": part.gate}


def slowest_doubled(rope):
    return {"frequencies": (*rope.frequencies[:-1], 2 * rope.frequencies[-1])}


BOTH = "layers 2 and 3"
FAULTS = {
    "swapped tensors": ("gemma3_text", MlpSpec, swapped, BOTH),
    "a window too wide by one": (
        "gemma3_text",
        AttentionSpec,
        lambda it: {"window": it.window and it.window + 1},
        "layer 2",
    ),
    "no window": ("gemma3_text", AttentionSpec, lambda _: {"window": None}, "layer 2"),
    "a RoPE that is wrong only far on": ("gemma3_text", RopeSpec, slowest_doubled, BOTH),
    "no embedding scale": ("gemma3_text", DecoderSpec, lambda _: {"embedding_scale": 1}, BOTH),
    "a logit scale": ("gemma3_text", DecoderSpec, lambda _: {"logit_scale": 1.01}, BOTH),
    "no long RoPE": ("phi3", RopeSpec, lambda _: {"long": None}, "layer 1"),
    "only the long RoPE": ("phi3", RopeSpec, lambda it: vars(it.long), "layer 1"),
    "no growth": ("ministral3", AttentionSpec, lambda _: {"query_growth": None}, "layer 1"),
    "no sinks": ("gpt_oss", AttentionSpec, lambda _: {"sinks": None}, "layers 0 and 1"),
    "a router's weights": ("glm4_moe", RouterSpec, lambda _: {"normalize": False}, "layer 2"),
    "one expert": (
        "qwen3_moe",
        ExpertSpec,
        lambda it: swapped(it) if ".experts.5." in it.up.name else {},
        "layer 1",
    ),
    "a recurrence's gates": (
        "qwen3_5",
        DeltaNetSpec,
        lambda it: {"beta": it.decay, "decay": it.beta},
        "layer 2",
    ),
    "another layer's cache": (
        "gemma4",
        AttentionSpec,
        lambda it: {"cache_of": 0} if it.cache_of == 2 else {},
        "layers 4 and 5",  # the second is tried behind the first
    ),
    "the layers' inputs": (
        "gemma4",
        LayerInputsSpec,
        lambda _: {"embedding_scale": 1},
        "layers 0, 1, 2, 3, 4 and 5",
    ),
}


CASES = [
    pytest.param(name, marks=() if family == "gemma3_text" else pytest.mark.slow)
    for name, (family, *_) in FAULTS.items()
]


@pytest.mark.parametrize("name", CASES)
def test_a_familys_fault_is_found_in_the_layers_that_have_it(tmp_path, monkeypatch, name):
    family, kind, fields, layers = FAULTS[name]
    monkeypatch.setattr(compare, "decoder_spec", lambda c: changed(decoder_spec(c), kind, fields))

    outcome = compare.compare(save(tmp_path, family), "float32", 1)

    assert outcome.verdict == Verdict.DIFFERS and outcome.detail.startswith(f"{layers}, with")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITH_VISION, "Mixtral-8x7B", "gpt-oss-20b", "Phi-4-mini"])
def test_published_configs_and_layouts_agree(tmp_path, name):
    save_as_published(tmp_path, PUBLISHED[name])

    assert compare.compare(tmp_path, "bfloat16", 1).verdict == Verdict.AGREES


def test_rounding_to_the_dtype_and_outliers_are_no_mismatch(tmp_path):
    def edit(weights):
        weights["model.embed_tokens.weight"][:, 3] *= 100
        weights["model.embed_tokens.weight"][::3] = 0  # untrained tokens
        weights["model.layers.3.post_feedforward_layernorm.weight"][7] = 3000

    edit_weights(save(tmp_path, "gemma3_text", vocab_size=3000, pad_token_id=2999), edit)

    assert compare.compare(tmp_path, "bfloat16", 1).verdict == Verdict.AGREES


def test_a_bin_file_with_per_layer_inputs_agrees(tmp_path):
    model = tiny_model("gemma4", vocab_size=3000, vocab_size_per_layer_input=3000)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")

    assert compare.compare(tmp_path, "float32", 1).verdict == Verdict.AGREES


@pytest.mark.parametrize(
    ("family", "tokens", "verdict"),
    [("qwen3_moe", 2, "agrees"), ("qwen3_moe", 3, "differs"), ("qwen3", 1, "differs")],
)
def test_only_a_router_excuses_a_few_tokens(tmp_path, monkeypatch, family, tokens, verdict):
    def rerouted(*arguments, right=compare.tuned_logits):
        (logits := right(*arguments))[-tokens:] *= 1.5
        return logits

    monkeypatch.setattr(compare, "tuned_logits", rerouted)

    assert compare.compare(save(tmp_path, family), "float32", 1).verdict == verdict


def test_layers_that_do_not_fit_in_memory_are_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 2**28)

    outcome = compare.compare(save(tmp_path, "gemma3_text"), "float32", 1)

    assert outcome.verdict == Verdict.UNKNOWN and "0.25 GiB is available" in outcome.detail


def test_tensors_that_transformers_cannot_find_give_no_verdict(tmp_path):
    def wrap(weights):
        weights.update({f"wrapper.{name}": weights.pop(name) for name in list(weights)})

    edit_weights(save(tmp_path, "gemma3_text"), wrap)

    with pytest.raises(LookupError, match="transformers finds no weights"):
        compare.compare(tmp_path, "float32", 1)
