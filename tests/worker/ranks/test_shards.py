"""A split model has the bits of an unsplit one, whatever its shapes and files."""

import numpy as np
import pytest
import torch

from harness.models.checkpoints import (
    edit_json,
    edit_weights,
    save_adapter,
    save_checkpoint,
    save_vicuna,
    served,
    tiny_model,
    weights_of,
)
from harness.models.gguf_files import blocky_model, mixed_types, save_gguf
from tests.support.engine.thread_ranks import use_threads
from tokenloom_service.process import ServiceError
from tokenloom_worker.batch import Chunk
from tokenloom_worker.kernels.cpu import packing
from tokenloom_worker.loading.backends.tuned import Limits, record
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.ranks.group import Ranks

IDS = np.random.default_rng(0).integers(5, 250, 40).tolist()
WIDE = {"hidden_size": 150, "intermediate_size": 301}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, **WIDE}, 2, {}),
    "ranks with only padding": ("llama", {"num_key_value_heads": 6}, 6, {}),
    "window": ("mistral", {"sliding_window": 21, "num_key_value_heads": 3, **WIDE}, 3, {}),
    "qk norm, tied": ("qwen3", {"tie_word_embeddings": True, "dtype": torch.bfloat16}, 2, {}),
    "int8, tied": ("qwen2", {"tie_word_embeddings": True, **WIDE}, 2, {"quantize": "int8"}),
    "output norms": ("gemma2", {"sliding_window": 21, **WIDE}, 2, {}),
    "output norms, int8": ("gemma3_text", {"num_key_value_heads": 3}, 3, {"quantize": "int8"}),
    "fused matrices": ("phi3", {"partial_rotary_factor": 0.6, **WIDE}, 2, {}),
    "queries scaled by position": ("ministral3", {}, 2, {}),
    "narrowed": ("llama", WIDE, 2, {"dtype": "float16"}),
}


@pytest.fixture(autouse=True)
def threads(monkeypatch):
    use_threads(monkeypatch)


def outcome(folder, **settings):
    """Its identities, and the bytes of a mixed batch's logits and states."""
    model = served(folder, threads=1, **settings)
    model.backend.network.forward([Chunk(IDS[:20], 0, [3, 1], False)])
    chunks = [Chunk(IDS[20:], 20, [3, 1, 4], True, drafted=2), Chunk(IDS[:5], 0, [2], True, True)]
    logits, states = model.backend.network.forward(chunks), model.backend.network.final_states()
    assert len(logits) == 4 and len(states) == 5 and np.isfinite(logits).all()
    return model.info.model_fingerprint, model.info.numerics_id, logits.tobytes(), states.tobytes()


@pytest.mark.parametrize(("family", "shape", "ranks", "options"), VARIANTS.values(), ids=VARIANTS)
def test_any_shape(tmp_path, family, shape, ranks, options):
    save_checkpoint(tmp_path, tiny_model(family, **shape))

    assert outcome(tmp_path, tensor_parallel=ranks, **options) == outcome(tmp_path, **options)


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("qwen3_moe", "experts"),
        ("qwen3_5", "recurrent layers"),
        ("gemma4", "per-layer inputs"),
        ("gemma4_unified", "heads of several shapes"),
        ("olmo2", "norms across heads"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(tmp_path, family, named):
    save_checkpoint(tmp_path, tiny_model(family))

    with pytest.raises(ServiceError, match=f"--tensor-parallel 2 .* a way to split {named}"):
        served(tmp_path, tensor_parallel=2)


@pytest.mark.slow
def test_a_quantised_gguf_file(tmp_path):
    model = blocky_model(hidden_size=96, tie_word_embeddings=True)
    path = save_gguf(tmp_path / "m.gguf", model, mixed_types)

    assert outcome(path, tensor_parallel=2) == outcome(path)


def test_bin_shards(tmp_path):
    save_vicuna(folder := tmp_path / "vicuna")

    assert outcome(folder, tensor_parallel=2) == outcome(folder)


def test_an_adapter_with_new_tokens(tmp_path):
    adapter, _ = save_adapter(tmp_path, 3, tied=True, target_modules=["q_proj", "lm_head"])

    assert outcome(adapter, tensor_parallel=2) == outcome(adapter)


@pytest.mark.parametrize("stored", ["only the head", "no prefixes", "a different head"])
def test_tied_weights_however_they_are_stored(tmp_path, stored, caplog):
    def rename(weights):
        if stored == "only the head":
            del weights["model.embed_tokens.weight"]
        elif stored == "no prefixes":
            del weights["lm_head.weight"]
            weights.update({n.removeprefix("model."): weights.pop(n) for n in list(weights)})

    edit_weights(save_checkpoint(tmp_path), rename)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)

    split = outcome(tmp_path, tensor_parallel=2)

    assert ("ties the output head" in caplog.text) == (stored == "a different head")
    assert split == outcome(tmp_path)


def test_a_rank_holds_its_share_of_the_weights(monkeypatch):
    def counted(weight_format, linear, *others):
        packed.append(linear.weight.numel())
        return pack(weight_format, linear, *others)

    sizes = {"vocab_size": 768, "hidden_size": 192, "intermediate_size": 384}
    whole, packed, pack = tiny_model(num_key_value_heads=3, **sizes), [], packing._packed
    monkeypatch.setattr(packing, "_packed", counted)

    record(weights_of(whole), Placement(torch.device("cpu")), Limits(64, 16), Ranks(1, 3))

    assert sum(packed) == pytest.approx(whole.num_parameters() / 3, rel=0.01)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"num_hidden_layers": 3}, "9 tensors have no stored weights"),
        ({"num_hidden_layers": 1}, "9 tensors have no place in the model"),
        ({"intermediate_size": 100}, r"wrong shape.*down_proj.weight \(\[60, 101\], not \[60, 100"),
        ({"hidden_act": "gelu"}, "--tensor-parallel 2 needs the tuned decoder.*gelu"),
        ({"num_key_value_heads": 3}, "6 attention heads and 3 key-value heads evenly. Use 3"),
        ({"num_key_value_heads": 1}, "cannot be split"),
    ],
)
def test_what_cannot_be_split_is_named(tmp_path, config, named):
    edit_json(save_checkpoint(tmp_path) / "config.json", **config)

    with pytest.raises(ServiceError, match=named):
        served(tmp_path, tensor_parallel=2)
