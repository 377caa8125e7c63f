"""Files with the keys and names of Ollama's converter, against those of llama.cpp's."""

import pytest

from tests.worker.models.gguf.converted import CASES
from tests.worker.models.gguf.test_configs import edited
from tests.worker.models.gguf.test_converted import assert_same_tensors
from tokenloom_worker.checkpoint.gguf.architectures import config_of
from tokenloom_worker.checkpoint.gguf.ollama import in_llama_cpps_terms


def translated(file, values):
    file.metadata = in_llama_cpps_terms(edited(file, values).metadata)
    return file


def test_llama_cpps_own_files_keep_their_configs(converted):
    for name in CASES:
        assert config_of(translated(converted(name), {})) == config_of(converted(name))


def test_gemma_3_1b_has_its_own_keys_for_rope_and_a_cap_too_many(converted):
    values = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa"])
    values |= {"rope.global.freq_base": 500.0, "rope.local.freq_base": 100.0}

    file = translated(converted("gemma3"), values | {"final_logit_softcapping": 30.0})

    assert config_of(file) == config_of(converted("gemma3"))
    assert file.metadata["tokenizer.ggml.add_space_prefix"] is False


def test_gemma_3_with_vision_leaves_its_constants_out(converted):
    gone = ["rope.freq_base", "rope.scaling.type", "rope.scaling.factor"]
    values = dict.fromkeys([*gone, "attention.layer_norm_rms_epsilon"])

    config = config_of(translated(converted("gemma3"), values | {"vision.block_count": 27}))

    rope = config["rope_parameters"]["full_attention"]
    assert rope == {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
    assert config["rms_norm_eps"] == 1e-6


def test_ministral_keeps_the_scale_of_its_attention(converted):
    values = dict.fromkeys(["rope.scaling.yarn_log_multiplier", "attention.temperature_scale"])
    values |= {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.3}

    file = translated(converted("ministral3"), values)

    assert config_of(file) == config_of(converted("ministral3"))


@pytest.mark.parametrize("kind", ["", "default"])
def test_rope_without_scaling_has_other_names(converted, kind):
    file = translated(converted("mistral"), {"rope.scaling.type": kind, "rope.scaling.factor": 0.0})

    assert config_of(file) == config_of(converted("mistral"))


def test_qwen3_5_counts_heads_by_layer_and_holds_its_image_encoder(converted):
    theirs = converted("qwen3.5")
    kinds, heads = (config_of(theirs)[key] for key in ("layer_types", "num_key_value_heads"))
    counts = [heads * (kind == "full_attention") for kind in kinds]

    file = translated(converted("qwen3.5"), {"attention.head_count_kv": counts})
    file.tensors = {name.replace("ssm_dt.bias", "ssm_dt"): t for name, t in file.tensors.items()}
    file.tensors["v.blk.0.attn_q.weight"] = file.tensors["token_embd.weight"]

    assert config_of(file) == config_of(theirs)
    assert_same_tensors(file, theirs)


def test_gemma_4s_tokenizer_is_not_sentencepiece():
    stored = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.merges": ["a b"]}

    metadata = in_llama_cpps_terms(stored | {"general.architecture": "gemma4"})

    assert metadata["tokenizer.ggml.model"] == "gemma4"
