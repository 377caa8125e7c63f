"""Random models with published checkpoints' config.json values and names, against transformers."""

import copy
import itertools
import json
import re

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from harness.models import vocabulary
from harness.models.checkpoints import (
    edit_weights,
    logits_after,
    logits_in_steps,
    randomise,
    served,
)
from tests.worker.models.families.published import PUBLISHED
from tokenloom_worker.checkpoint.config import Kind, auto_class
from tokenloom_worker.models.families import decoder_spec

TOKENS = 150
WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
# Each count of key heads, and the counts that keep their ratio to it.
HEADS = {
    "num_key_value_heads": ("num_attention_heads", "num_global_key_value_heads"),
    "linear_num_key_heads": ("linear_num_value_heads",),
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
TOWERS = {
    "gemma4": None,
    "gemma4_unified": None,
    "mistral3": TOWER | {"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 16},
}
OTHER_TOWER = TOWER | {"depth": 1, "out_hidden_size": 16, "deepstack_visual_indexes": []}


def shrunk(published):
    """Heads keep their size and their grouping, and experts keep their number."""
    config = copy.deepcopy(published)
    if "text_config" in config:
        config["vision_config"] = TOWERS.get(config["model_type"], OTHER_TOWER)
    text = config.get("text_config", config)
    head_dim = text["hidden_size"] // text["num_attention_heads"]
    for keys, others in HEADS.items():
        divisor = max(text.get(keys, 1) // 2, 1)
        text |= {key: max(text[key] // divisor, 1) for key in (keys, *others) if text.get(key)}
    text["hidden_size"] = 64 if "head_dim" in text else head_dim * text["num_attention_heads"]
    text |= {key: 16 for key in WIDTHS if key in text}
    text |= dict.fromkeys({"vocab_size", "vocab_size_per_layer_input"} & {*text}, 320)
    text |= {"pad_token_id": 0, "bos_token_id": vocabulary.BOS, "eos_token_id": vocabulary.EOS}
    if text.get("sliding_window"):
        text["sliding_window"] = min(text["sliding_window"], 128)
    count = text.get("full_attention_interval", text.get("first_k_dense_replace", 1) + 1)
    if kinds := text.get("layer_types"):  # one period, and another if it shares that one's cache
        count = next(n for n in itertools.count(1) if kinds[n:] == kinds[:-n])
        if text.get("num_kv_shared_layers"):
            text["num_kv_shared_layers"], count = count, 2 * count
        text["layer_types"] = kinds[:count]
    text["num_hidden_layers"] = count
    return config


def expanded(name):
    pieces = (piece.strip("{}").split(",") for piece in re.split(r"(\{.*?\})", name))
    return map("".join, itertools.product(*pieces))


def save_as_published(folder, published):
    """Returns the model in float32. Its weights are stored in bfloat16."""
    values = shrunk(published.config)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    auto = auto_class(config, Kind.CAUSAL)
    if "text_config" in values:
        auto = transformers.AutoModelForImageTextToText
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    torch.manual_seed(0)
    model = randomise(auto.from_config(config, **options), spread=0.05)
    for name, tensor in model.state_dict().items():
        if values["model_type"].startswith("gemma4") and "q_norm" in name:
            tensor /= 16  # nothing else scales its scores, whose size would magnify rounding
        tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder, save_original_format=not published.stacked)
    vocabulary.pretrained().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(values))
    last = config.get_text_config().num_hidden_layers - 1

    def edit(weights):
        for name, weight in weights.items():
            exact = name.endswith(("A_log", "e_score_correction_bias"))
            weights[name] = weight if exact else weight.bfloat16()
            if values["model_type"] == "qwen3_vl_moe" and ".experts." in name:
                weights[name] = weights[name].mT.contiguous()
        for name in published.unused:
            weights[name.replace("#+1", f"{last + 1}").replace("#", f"{last}")] = torch.ones(3)

    text_names = (n for n in load_file(folder / "model.safetensors") if not is_vision(n))
    wanted = {name for pattern in published.names for name in expanded(pattern)}
    assert {re.sub(r"\.\d+\.", ".#.", name) for name in text_names} == wanted
    edit_weights(folder, edit)
    return model


def is_vision(name):
    return "visual" in name or "vision" in name or "multi_modal" in name


@pytest.mark.slow
@pytest.mark.parametrize("published", PUBLISHED.values(), ids=PUBLISHED)
def test_logits_match_transformers(tmp_path, published):
    model = save_as_published(tmp_path, published)
    ids = np.random.default_rng(0).integers(11, 260, size=TOKENS).tolist()

    loaded = served(tmp_path, engine="tuned", max_model_len=256, kv_cache_dtype="float32")

    expected = model(torch.tensor([ids]), use_cache=False).logits[0]
    errors = np.abs(logits_in_steps(loaded.backend.network, ids) - expected.numpy()).max(axis=1)
    # Among hundreds of experts, two can be so close in a row that rounding picks either.
    has_experts = any(".experts." in name for name in published.names)
    assert (errors > 2e-4).sum() <= 2 * has_experts and errors.max() < 0.1


@pytest.mark.slow
def test_an_adapter_that_was_trained_beside_the_vision_tower_is_merged(tmp_path):
    base, ids = save_as_published(tmp_path / "base", PUBLISHED["Qwen3.6-27B"]), list(range(15, 45))
    base.name_or_path = str(tmp_path / "base")
    lora = peft.LoraConfig(r=4, target_modules=["in_proj_qkv", "qkv"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).requires_grad_(False).eval()
    model.save_pretrained(tmp_path / "adapter")
    expected = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1]

    for engine in ("tuned", "transformers"):
        loaded = served(tmp_path / "adapter", engine=engine, dtype="float32", max_model_len=256)
        np.testing.assert_allclose(logits_after(loaded, ids), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen3-235B-A22B", 235.1),
        ("Qwen3-Next-80B-A3B", 79.7),
        ("gpt-oss-20b", 20.9),
        ("gemma-4-26B-A4B", 25.2),
        ("Phi-4-mini", 3.8),
    ],
)
def test_at_full_size_the_spec_has_every_weight(name, billions):
    spec = decoder_spec(transformers.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name].config)))

    matrices = set(spec.matrices()) - ({spec.head} if spec.tied else set())

    assert round(sum(m.outputs * m.inputs for m in matrices) / 1e9, 1) == billions
