"""Finding and reading the tensors of checkpoints that fuse or stack them."""

import json
import weakref

import numpy as np
import peft
import psutil
import pytest
import torch

from harness.models.checkpoints import (
    edit_weights,
    logits_after,
    save_checkpoint,
    served,
    tiny_model,
    weights_of,
)
from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.config import read_config
from tokenloom_worker.checkpoint.files import WeightFiles
from tokenloom_worker.checkpoint.tensors import FileTensors
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.weights import DecoderWeights

IDS = list(range(5, 45))
EXPERTS = "model.layers.1.mlp.experts"


def opened(folder, model, dtype=torch.float32):
    source = FileTensors(WeightFiles(folder))
    return DecoderWeights(decoder_spec(model.config), source, dtype, lambda _: WeightFormat.INT8)


def save(folder, model, layout):
    if layout == "bin":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    else:
        model.save_pretrained(folder, save_original_format=layout == "hub")


@pytest.mark.parametrize("layout", ["hub", "stacked", "bin"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe", "gpt_oss"])
def test_every_layout_gives_the_same_matrices(tmp_path, family, layout):
    save(tmp_path, model := tiny_model(family), layout)

    stored, in_memory = opened(tmp_path, model), weights_of(model)

    assert not stored.findings()
    for matrix in stored.spec.matrices():
        torch.testing.assert_close(vars(stored.linear(matrix)), vars(in_memory.linear(matrix)))


@pytest.mark.parametrize(
    ("layout", "name"),
    [("hub", f"{EXPERTS}.3.up_proj.weight"), ("stacked", f"{EXPERTS}.down_proj")],
)
@pytest.mark.parametrize("problem", ["missing", "wrong shape", "unused"])
def test_a_faulty_expert_is_named_as_it_is_stored(tmp_path, layout, name, problem):
    save(tmp_path, model := tiny_model("qwen3_moe"), layout)
    name = f"{EXPERTS}.7.up_proj.weight" if problem == "unused" else name

    def spoil(weights):
        weights.pop(name, None)
        weights |= {} if problem == "missing" else {name: torch.ones(2, 2)}

    edit_weights(tmp_path, spoil)

    [finding] = opened(tmp_path, model).findings()
    assert finding.blame and problem in finding.message
    assert [detail.split()[0] for detail in finding.names] == [name]


def test_an_expert_is_read_without_the_rest_of_its_stack(tmp_path):
    model = tiny_model("qwen3_moe", num_experts=64, moe_intermediate_size=256)
    save(tmp_path, model, "stacked")
    weights, counters = opened(tmp_path, model), psutil.Process().io_counters
    down = weights.spec.layers[1].mlp.experts[40].down
    before = counters().read_chars

    read = weights.linear(down).weight

    assert counters().read_chars - before < 8 * read.nbytes
    assert torch.equal(read, model.model.layers[1].mlp.experts.down_proj[40])


def test_a_file_that_is_cut_during_the_load_is_named(tmp_path):
    save(tmp_path, model := tiny_model(), "hub")
    weights, path = opened(tmp_path, model), tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4])

    with pytest.raises(Fault, match=r"model\.safetensors was cut short"):
        weights.norm(weights.spec.final_norm)


def test_what_is_stored_in_float32_to_stay_exact_does(tmp_path):
    save(tmp_path / "glm", glm := tiny_model("glm4_moe"), "hub")
    save(tmp_path / "qwen", qwen := tiny_model("qwen3_5_moe"), "hub")
    weights, gate = opened(tmp_path / "glm", glm, torch.bfloat16), glm.model.layers[1].mlp.gate
    router = weights.spec.layers[1].mlp.branches[0].router

    assert torch.equal(weights.tensor(router.choice_bias), gate.e_score_correction_bias)
    assert torch.equal(weights.linear(router.scores).weight, gate.weight)
    assert weights.format_of(router.scores) == WeightFormat.FLOAT32

    weights = opened(tmp_path / "qwen", qwen, torch.bfloat16)
    layer = weights.spec.layers[0]
    decay_log = weights.tensor(layer.attention.decay_log)
    assert torch.equal(decay_log, qwen.model.layers[0].linear_attn.A_log)
    assert weights.format_of(layer.mlp.branches[0].router.scores) == WeightFormat.BFLOAT16


def test_a_stack_in_memory_is_let_go_after_its_last_expert():
    model = tiny_model("qwen3_moe")
    weights, stack = weights_of(model), weakref.ref(model.model.layers[0].mlp.experts.gate_up_proj)
    del model.model.layers[0].mlp.experts.gate_up_proj
    *others, last = weights.spec.layers[0].mlp.experts

    for matrix in (*(m for expert in others for m in (expert.gate, expert.up)), last.gate):
        weights.linear(matrix)
    assert stack() is not None

    weights.linear(last.up)
    assert stack() is None


@pytest.mark.parametrize(
    ("family", "target"),
    [("glm4_moe", "q_proj"), ("qwen3_next", "in_proj_qkvz"), ("gemma4_unified", "k_proj")],
)
@pytest.mark.slow
def test_an_adapter_is_merged(tmp_path, family, target):
    save_checkpoint(tmp_path / "base", base := tiny_model(family))
    base.name_or_path = str(tmp_path / "base")
    lora = peft.LoraConfig(r=4, target_modules=[target], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).requires_grad_(False).eval()
    model.save_pretrained(tmp_path / "adapter")

    loaded = served(tmp_path / "adapter", engine="tuned")

    expected = model(torch.tensor([IDS]), use_cache=False).logits[0, -1]
    np.testing.assert_allclose(logits_after(loaded, IDS), expected, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_the_fingerprint_does_not_depend_on_the_backend(tmp_path, family):
    save_checkpoint(tmp_path, tiny_model(family))

    tuned, plain = (served(tmp_path, engine=engine).info for engine in ("tuned", "transformers"))

    assert tuned.model_fingerprint == plain.model_fingerprint


def test_glms_further_layer_is_passed_over_though_its_config_turns_it_off(tmp_path):
    save(tmp_path, model := tiny_model("glm4_moe", num_nextn_predict_layers=0), "hub")
    further = {"model.layers.3.eh_proj.weight": torch.ones(2, 2)}
    edit_weights(tmp_path, lambda weights: weights.update(further))

    assert not opened(tmp_path, model).findings()


@pytest.mark.parametrize("tied", [False, True])
def test_where_mistral_3_names_no_tying_its_text_half_decides(tmp_path, tied):
    (model := tiny_model("mistral", tie_word_embeddings=tied)).save_pretrained(tmp_path)
    config = {"model_type": "mistral3", "text_config": model.config.to_dict()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model.config = read_config(tmp_path, trust_remote_code=False)

    weights = opened(tmp_path, model)

    assert not weights.findings()
    assert weights.tied == tied


def test_an_experts_gate_and_up_projections_are_read_once(tmp_path):
    save(tmp_path, model := tiny_model("gpt_oss", hidden_size=300), "stacked")
    weights, counters = opened(tmp_path, model), psutil.Process().io_counters
    expert = weights.spec.layers[1].mlp.experts[4]
    gate, before = weights.linear(expert.gate).weight, counters().read_chars

    up = weights.linear(expert.up).weight

    assert counters().read_chars - before < up.nbytes
    stored = model.model.layers[1].mlp.experts.gate_up_proj[4]
    assert torch.equal(gate, stored[:, ::2].T) and torch.equal(up, stored[:, 1::2].T)
