"""Quantised checkpoints: named for what they are, and measured as they will be in memory."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.hub_kernels import get_kernel

from harness.models.checkpoints import (
    edit_json,
    edit_weights,
    logits_after,
    save_checkpoint,
    served,
    tiny_model,
)
from tokenloom_service.findings import SETUP, Fault
from tokenloom_service.process import ServiceError
from tokenloom_worker import resources
from tokenloom_worker.checkpoint.faults import blaming
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.quant.scaled import find_scaled
from tokenloom_worker.doctor.examine import examine
from tokenloom_worker.loading import sizing
from tokenloom_worker.loading.checkpoint import locate, open_checkpoint
from tokenloom_worker.loading.layer_check.compare import compare
from tokenloom_worker.loading.layer_check.outcome import Verdict
from tokenloom_worker.settings import WorkerSettings

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
MLX = {"group_size": 64, "bits": 4}


@pytest.fixture(autouse=True)
def without_hub_kernels(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "kernels"))


def save_fp8(folder, family="llama", **sizes):
    def quantise(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            weights[name] = weights[name].to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.rand([n // 64 for n in weights[name].shape]) + 0.5

    save_checkpoint(folder, tiny_model(family, torch.bfloat16, **SIZES, **sizes))
    edit_weights(folder, quantise)
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}


def save_fp8_experts(folder):
    """As Qwen3-MoE and GLM are published."""
    return save_fp8(folder, "qwen3_moe", moe_intermediate_size=64)


def save_static_fp8(folder):
    """As Ministral 3 is published: one scale for each matrix, and one for its input."""

    def rescale(weights):
        for name in [name for name in weights if name.endswith("_scale_inv")]:
            weights[name] = weights[name][0, 0].bfloat16()
            weights[name.replace("weight_scale_inv", "activation_scale")] = weights[name] * 2

    fields = save_fp8(folder, "ministral3")
    edit_weights(folder, rescale)
    return fields | {"activation_scheme": "static", "weight_block_size": None}


def save_mxfp4(folder):
    """As gpt-oss stores its experts: 32 weights in 16 bytes, and a byte for their exponent."""

    def quantise(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)

    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    save_checkpoint(folder, tiny_model("gpt_oss", torch.bfloat16, **SIZES, **experts))
    edit_weights(folder, quantise)
    edit_json(folder / "config.json", dtype=None)  # gpt-oss names none
    return {"quant_method": "mxfp4"}


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("save", [save_fp8, save_mxfp4])
def test_weights_that_are_widened_are_checked_at_that_size(tmp_path, monkeypatch, save, dtype):
    edit_json(tmp_path / "config.json", quantization_config=save(tmp_path))
    settings = WorkerSettings(model=str(tmp_path), device="cpu", dtype=dtype, engine="transformers")
    on_disk = (tmp_path / "model.safetensors").stat().st_size

    checkpoint = open_checkpoint(settings, locate(settings))

    loaded = sum(weight.nbytes for weight in checkpoint.model.parameters())
    assert not any(finding.blame for finding in checkpoint.findings)
    assert checkpoint.stored.whole_bytes == pytest.approx(loaded, rel=0.01)
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 1.5 * on_disk)
    for engine, widens in (("transformers", "transformers"), ("auto", "the tuned decoder")):
        if (save, dtype, engine) == (save_mxfp4, "auto", "auto"):
            continue  # it keeps them
        with pytest.raises(Fault, match=rf"too little memory.*{widens} widens (fp8|mxfp4) weights"):
            served(tmp_path, dtype=dtype, engine=engine)


def test_mxfp4_is_served_without_its_kernels(tmp_path):
    edit_json(tmp_path / "config.json", quantization_config=save_mxfp4(tmp_path))
    widened = Mxfp4Config(dequantize=True)
    oracle = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=widened
    )

    logits = logits_after(served(tmp_path, dtype="float32", engine="transformers"), [1, 40, 41])

    expected = oracle(torch.tensor([[1, 40, 41]])).logits[0, -1].detach()
    torch.testing.assert_close(torch.as_tensor(logits), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("save", [save_fp8, save_fp8_experts, save_static_fp8, save_mxfp4])
def test_the_tuned_decoder_widens_weights_as_transformers_does(tmp_path, save):
    edit_json(tmp_path / "config.json", quantization_config=save(tmp_path))
    ids, plain = list(range(5, 45)), served(tmp_path, dtype="float32", engine="transformers")

    loaded = served(tmp_path, dtype="float32", engine="tuned")

    np.testing.assert_allclose(logits_after(loaded, ids), logits_after(plain, ids), atol=1e-3)
    assert loaded.info.model_fingerprint == plain.info.model_fingerprint
    assert save is save_mxfp4 or served(tmp_path).info.dtype == "bfloat16"
    assert served(tmp_path, quantize="int8").info.dtype == "int8"


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_fp8_experts, save_mxfp4])
def test_widened_layers_can_be_compared_at_a_first_start(tmp_path, save):
    edit_json(tmp_path / "config.json", quantization_config=save(tmp_path))

    assert compare(tmp_path, "torch.bfloat16", 2).verdict == Verdict.AGREES


@pytest.mark.slow
def test_mxfp4_experts_stay_in_four_bits(tmp_path):
    edit_json(tmp_path / "config.json", quantization_config=save_mxfp4(tmp_path))
    settings = WorkerSettings(model=str(tmp_path))
    ids, plain = list(range(5, 15)), served(tmp_path, dtype="float32", engine="transformers")

    weights, loaded = open_checkpoint(settings, locate(settings)).model, served(tmp_path)

    assert weights.packed_bytes() <= (tmp_path / "model.safetensors").stat().st_size
    assert loaded.info.dtype == "mxfp4"
    expected = logits_after(plain, ids)
    assert np.std(logits_after(loaded, ids) - expected) < 0.05 * np.std(expected)


@pytest.mark.slow
def test_the_doctor_examines_mxfp4_without_room_to_widen_it(tmp_path, monkeypatch):
    edit_json(tmp_path / "config.json", quantization_config=save_mxfp4(tmp_path))
    on_disk = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(sizing, "fits_in_memory", lambda size: size < 1.5 * on_disk)

    findings = list(examine(WorkerSettings(model=str(tmp_path))))

    assert "not compared with plain transformers, in which it takes" in findings[0].message
    assert not any(finding.blame for finding in findings)


def test_weights_that_transformers_keeps_packed_are_left_to_it(tmp_path, monkeypatch):
    edit_json(tmp_path / "config.json", quantization_config=save_fp8(tmp_path))
    monkeypatch.setattr(quantised, "is_widened", lambda config: False)

    with pytest.raises(Fault, match="lacks kernels for fp8 weights"):
        served(tmp_path, engine="tuned")


@pytest.mark.parametrize(("scales", "problem"), [([[1.0] * 3], "unused"), ([[torch.nan]], "NaN")])
def test_faulty_scales_are_named(tmp_path, scales, problem):
    edit_json(tmp_path / "config.json", quantization_config=save_fp8(tmp_path))
    name = "model.layers.0.mlp.up_proj.weight_scale_inv"
    edit_weights(tmp_path, lambda weights: weights.update({name: torch.tensor(scales)}))

    with pytest.raises(ServiceError, match=f"{problem}.*: {name}"):
        served(tmp_path)


@pytest.mark.slow
def test_an_adapter_is_merged_into_widened_weights(tmp_path):
    import peft  # slow

    fields = save_fp8(tmp_path / "base")
    edit_json(tmp_path / "base/config.json", quantization_config=fields)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(base, lora)).save_pretrained(tmp_path / "adapter")

    logits = logits_after(served(tmp_path / "adapter", dtype="float32", engine="tuned"), [1, 40])

    expected = model(torch.tensor([[1, 40]])).logits[0, -1].detach()
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_a_kernel_that_cannot_be_fetched_is_not_the_checkpoints_fault():
    with pytest.raises(Fault, match="kernel from the hub") as refusal, blaming("weights", "them"):
        get_kernel("kernels-community/finegrained-fp8", version=1)

    assert refusal.value.finding.blame == SETUP


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"quantization": MLX, "quantization_config": MLX}, "with MLX.*made from.*mlx_lm.server"),
        ({"quantization": MLX}, "with MLX"),
        ({"quantization_config": MLX | {"mode": "mxfp4"}}, "with MLX"),
        ({"quantization_config": MLX | {"desc_act": False}}, "config.json does not name"),
    ],
)
def test_a_method_without_a_name_is_not_taken_for_bitsandbytes(
    tiny_checkpoint, tmp_path, keys, cause
):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "export")
    edit_json(folder / "config.json", **keys)

    with pytest.raises(Fault, match=cause) as refusal:
        served(folder, quantize="int8")

    assert refusal.value.finding.blame == SETUP


@pytest.mark.parametrize(("rows", "found"), [(1024, True), (960, False)])
def test_fp8_blocks_with_a_short_last_one_are_not_taken_for_equal_ones(rows, found):
    weight = torch.empty(rows, 128, dtype=torch.float8_e4m3fn)

    scaled = find_scaled({"a.weight": weight, "a.weight_scale_inv": torch.ones(8, 1)})

    assert ("a.weight" in scaled) == found
