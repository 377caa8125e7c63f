"""AWQ, GPTQ and compressed-tensors checkpoints, against transformers on the rounded weights."""

import numpy as np
import pytest
import torch

from harness.models.checkpoints import (
    edit_json,
    edit_weights,
    logits_after,
    save_checkpoint,
    served,
    tiny_model,
)
from tokenloom_service.findings import Fault
from tokenloom_service.process import ServiceError
from tokenloom_worker.doctor.examine import examine
from tokenloom_worker.loading.layer_check.compare import compare
from tokenloom_worker.loading.layer_check.outcome import Verdict
from tokenloom_worker.settings import WorkerSettings

IDS = list(range(5, 25))
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
W4A16 = {"num_bits": 4, "type": "int", "strategy": "group"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "sparsity_config": {"format": "dense", "global_sparsity": 0.14},
}
AWQ = {"quant_method": "awq", "bits": 4, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4}
CONFIGS = {
    "awq": AWQ | {"group_size": 128},
    "gptq": GPTQ | {"group_size": 64},
    "gptq, reordered": GPTQ | {"group_size": 32, "desc_act": True},
    "gptq, reordered, a short last group": GPTQ | {"group_size": 128, "desc_act": True},
    "gptq v2, by row": GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"},
    **{
        name: COMPRESSED | {"config_groups": {"all": {"weights": W4A16 | own}}}
        for name, own in {
            "symmetric": {"group_size": 128, "symmetric": True},
            "asymmetric, reordered": {"group_size": 32, "symmetric": False, "actorder": "group"},
        }.items()
    },
}


def words(values, places=range(8)):
    """Along the last axis. `places` has the value for each nibble, from the lowest."""
    eights = values.long().unflatten(-1, (-1, 8))[..., list(places)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def stored_parts(config, codes, scales, zeros, groups):
    if config["quant_method"] == "awq":
        places = (0, 2, 4, 6, 1, 3, 5, 7)
        return {
            "qweight": words(codes.T, places),
            "qzeros": words(zeros.T, places),
            "scales": scales.T,
        }
    if config["quant_method"] == "gptq":
        less = 0 if "checkpoint_format" in config else 0x11111111
        parts = {"qweight": words(codes).T, "qzeros": words(zeros.T) - less, "scales": scales.T}
        return parts | {"g_idx": groups.int(), "bias": torch.zeros(len(codes))}
    parts = {"packed": words(codes), "scale": scales, "shape": torch.tensor(codes.shape)}
    if not config["config_groups"]["all"]["weights"]["symmetric"]:
        parts |= {"zero_point": words(zeros.T).T, "g_idx": groups.int()}
    return {f"weight_{name}": part for name, part in parts.items()}


def save(folder, name, family="llama"):
    """Returns the model with the weights that the checkpoint stands for."""
    config, model = (
        CONFIGS[name],
        tiny_model(family, **SIZES | ({"intermediate_size": 160} if "short" in name else {})),
    )
    options = config.get("config_groups", {}).get("all", {}).get("weights", config)

    def quantise(weights):
        for key in [key for key in weights if key.endswith("_proj.weight")]:
            outputs, inputs = weights.pop(key).shape
            size = options["group_size"] if options["group_size"] > 0 else inputs
            groups = (torch.randperm if "reordered" in name else torch.arange)(inputs) // size
            codes = torch.randint(16, (outputs, inputs))
            scales = (torch.rand(outputs, -(-inputs // size)) / 60).half()
            zeros = torch.randint(*((8, 9) if name == "symmetric" else (0, 16)), scales.shape)
            model.get_parameter(key).copy_((codes - zeros[:, groups]) * scales.float()[:, groups])
            for suffix, part in stored_parts(config, codes, scales, zeros, groups).items():
                weights[key.removesuffix("weight") + suffix] = part.contiguous()

    save_checkpoint(folder, model)
    edit_weights(folder, quantise)
    edit_json(folder / "config.json", quantization_config=config)
    return model


def error(ours, model):
    expected = model(torch.tensor([IDS])).logits[0, -1].numpy()
    return np.std(logits_after(ours, IDS) - expected) / expected.std()


@pytest.mark.parametrize("name", CONFIGS)
def test_widened_they_give_the_same_logits(tmp_path, name):
    model = save(tmp_path, name)

    assert error(served(tmp_path, dtype="float32"), model) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_by_default_they_stay_in_four_bits(tmp_path, name):
    model = save(tmp_path, name)

    ours = served(tmp_path)

    assert ours.info.dtype == CONFIGS[name]["quant_method"]
    assert 1e-4 < error(ours, model) < 0.06  # its activations are rounded


@pytest.mark.slow
def test_layers_can_be_compared_at_a_first_start(tmp_path):
    save(tmp_path, "gptq, reordered", "qwen3")

    assert compare(tmp_path, "torch.float32", 2).verdict == Verdict.AGREES


def test_the_doctor_needs_no_further_package(tmp_path):
    save(tmp_path, "awq")

    findings = list(examine(WorkerSettings(model=str(tmp_path), dtype="float32")))

    assert not any(finding.blame for finding in findings)
    assert "not compared with plain transformers, which needs gptqmodel" in findings[0].message


@pytest.mark.parametrize(
    ("changed", "settings"),
    [({"bits": 8}, {}), ({"version": "gemv"}, {}), ({}, {"engine": "transformers"})],
)
def test_what_only_transformers_can_run_names_its_package(tmp_path, changed, settings):
    save(tmp_path, "awq")
    edit_json(tmp_path / "config.json", quantization_config=CONFIGS["awq"] | changed)

    with pytest.raises(Fault, match="pip install gptqmodel"):
        served(tmp_path, **settings)


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("scales", lambda scales: scales * torch.nan, "NaN.*up_proj.scales"),
        ("qzeros", lambda zeros: zeros[:1], "up_proj.weight"),
        ("g_idx", lambda groups: groups + 5, "up_proj.g_idx does not put 64 inputs"),
        ("bias", lambda bias: bias + 1, "unused.*up_proj.bias"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, part, change, cause):
    save(tmp_path, "gptq")
    name = f"model.layers.0.mlp.up_proj.{part}"
    edit_weights(tmp_path, lambda weights: weights.update({name: change(weights[name])}))

    with pytest.raises((Fault, ServiceError), match=cause):
        served(tmp_path, dtype="float32")
