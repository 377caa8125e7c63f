"""Values that no file stores, and metadata that is wrong or describes another kind of model."""

import pytest

from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.gguf.architectures import config_of
from tokenloom_worker.checkpoint.gguf.architectures.rope import fraction
from tokenloom_worker.checkpoint.gguf.tensors import GgufTensors


def edited(file, values):
    """Keys are without the architecture's prefix. None removes one."""
    for key, value in values.items():
        if not key.startswith(("general.", "tokenizer.")):
            key = f"{file.metadata['general.architecture']}.{key}"
        file.metadata[key] = value
        if value is None:
            del file.metadata[key]
    return file


@pytest.mark.parametrize(
    ("name", "layers", "width", "heads", "head_dim", "scalar"),
    [
        ("gemma2", 42, 3584, 16, 256, 256),
        ("gemma2", 46, 4608, 32, 128, 144),
        ("gemma3", 48, 3840, 16, 256, 256),
        ("gemma3", 62, 5376, 32, 128, 168),
    ],
)
def test_gemmas_scale_of_scores_follows_from_its_size(
    converted, name, layers, width, heads, head_dim, scalar
):
    sizes = {"block_count": layers, "embedding_length": width, "attention.head_count": heads}
    sizes["attention.key_length"] = head_dim

    assert config_of(edited(converted(name), sizes))["query_pre_attn_scalar"] == scalar


def test_llama_3s_scaling_and_the_epsilon_are_those_of_config_json(converted):
    config = config_of(converted("llama-3"))

    assert config["rms_norm_eps"] == 1e-3
    assert config["rope_parameters"] == {
        "rope_type": "llama3",
        "rope_theta": 5e4,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def test_an_early_file_needs_few_keys(converted):
    gone = ["attention.key_length", "attention.head_count_kv", "rope.dimension_count"]
    gone += ["rope.freq_base", "rope.scaling.type", "rope.scaling.factor"]

    config = config_of(edited(converted("llama"), dict.fromkeys(gone) | {"rope.scale_linear": 4.0}))

    assert (config["head_dim"], config["num_key_value_heads"]) == (8, 4)
    assert config["rope_parameters"] == {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}


def test_a_hybrid_with_no_list_of_layers_has_an_interval(converted):
    values = {"attention.recurrent_layers": None, "full_attention_interval": 3}

    kinds = config_of(edited(converted("qwen3.5"), values))["layer_types"]

    assert kinds == ["linear_attention", "linear_attention", "full_attention"]


def test_token_ids_are_the_files_or_none(converted):
    ids = {"tokenizer.ggml.eos_token_id": 7, "tokenizer.ggml.bos_token_id": 2**32 - 1}

    config = config_of(edited(converted("phi3"), ids))

    assert [config[f"{name}_token_id"] for name in ("eos", "bos", "pad")] == [7, None, None]


def test_the_rotated_share_of_a_head_survives_rounding_down():
    pairs = [(part, whole) for whole in range(2, 257, 2) for part in range(2, whole + 1, 2)]

    assert all(int(whole * fraction(part, whole)) == part for part, whole in pairs)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("llama", {"general.architecture": "mamba"}, "'mamba' is not read from GGUF, only gemma2"),
        ("llama", {"general.architecture": None}, "names no architecture"),
        ("llama", {"block_count": 2**40}, "llama.block_count .* is 1099511627776, and must be"),
        ("llama", {"embedding_length": None}, "llama.embedding_length .* is missing"),
        ("llama", {"attention.head_count": 0}, "head_count .* is 0"),
        ("llama", {"attention.head_count": [4, 2]}, r"head_count .* is \[4, 2\]"),
        ("llama", {"attention.head_count": 8}, r"attn_q.* \[64.*needs 128 rows"),
        ("llama", {"attention.layer_norm_rms_epsilon": float("nan")}, "epsilon .* is nan"),
        ("llama", {"rope.scaling.type": "longrope"}, "no RoPE factors are stored"),
        ("llama", {"attention.causal": False}, "bidirectional attention"),
        ("llama-3", {"rope.dimension_count": 8}, "rope_freqs.weight .* 4 positive numbers"),
        ("mixtral", {"expert_count": 4}, "is 4, and must be the number of experts in blk.0"),
        ("mixtral", {"expert_used_count": 4}, "expert_used_count .* from 1 to 3"),
        ("granite", {"rope.scaling.finetuned": False}, "a Granite that has no RoPE"),
        ("qwen3", {"pooling_type": 3}, "an embedding or reranking model"),
        ("qwen3.5", {"ssm.state_size": 2**30}, "the GGUF file's metadata needs .* rows"),
        ("qwen3.5", {"attention.recurrent_layers": [True]}, "for each of 3 layers"),
        ("qwen4", {"ple.layers": [0]}, "n-gram embeddings"),
        ("qwen4", {"attention.compress_ratios": [0, 0]}, "compress_ratios"),
        ("glm-4.5", {"expert_gating_func": 1}, "router has no sigmoid"),
    ],
)
def test_a_refusal_names_its_cause(converted, name, values, cause):
    with pytest.raises(Fault, match=cause):
        GgufTensors(edited(converted(name), values))
