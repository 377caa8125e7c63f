"""Llama, Mistral, Mixtral, Granite and SmolLM3, whose queries and keys the converter permutes."""

from tokenloom_worker.checkpoint.gguf.architectures.header import (
    Config,
    Header,
    common,
    unsupported,
)
from tokenloom_worker.checkpoint.gguf.architectures.layers import (
    KINDS,
    Architecture,
    Layer,
    split_qkv,
    unstack_experts,
)
from tokenloom_worker.checkpoint.gguf.architectures.origin import Origin
from tokenloom_worker.checkpoint.gguf.architectures.rope import rope_parameters


def _dense(header: Header, model_type: str) -> Config:
    rope, bias = rope_parameters(header), header.has("ffn_up.bias")
    return common(header, model_type, rope_parameters=rope, mlp_bias=bias)


def _llama(header: Header) -> Config:
    """GGUF stores no sliding window for these models, so Mistral 7B v0.1 runs without one."""
    config = _dense(header, "llama")
    if header.count("expert_count", 0):
        count, chosen = header.experts()
        config |= {"model_type": "mixtral", "num_local_experts": count}
        config |= {"num_experts_per_tok": chosen}
    elif beta := header.number("attention.temperature_scale", 0):
        original = header.count("rope.scaling.original_context_length")
        growth = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
        config["model_type"] = "ministral3"
        config["rope_parameters"] |= growth
    elif config["hidden_size"] % config["num_attention_heads"]:  # which Llama's config refuses
        config["model_type"] = "mistral"
    return config if config["model_type"] == "llama" else config | {"sliding_window": None}


def _granite(header: Header) -> Config:
    if not header.get("rope.scaling.finetuned", True):  # for Granite, false switches RoPE off
        raise unsupported("a Granite that has no RoPE")
    return _dense(header, "granite") | {
        "attention_multiplier": header.number("attention.scale", 0) or header.head_dim() ** -0.5,
        "embedding_multiplier": header.number("embedding_scale", 1.0),
        "residual_multiplier": header.number("residual_scale", 1.0),
        "logits_scaling": header.number("logit_scale"),
    }


def _smollm3(header: Header) -> Config:
    return _dense(header, "smollm3") | {"no_rope_layer_interval": 4}  # not stored in GGUF


def _restore(layer: Layer, config: Config) -> None:
    split_qkv(layer)
    for letter, heads in (("q", "num_attention_heads"), ("k", "num_key_value_heads")):
        for name in {f"self_attn.{letter}_proj.{kind}" for kind in KINDS} & layer.keys():
            layer[name] = _in_halves(layer[name], config[heads], config["head_dim"])
    unstack_experts(layer, "block_sparse_moe.experts", ("w1", "w3", "w2"))


def _in_halves(origin: Origin, heads: int, head_dim: int) -> Origin:
    """llama.cpp's RoPE pairs neighbouring values, and transformers' pairs a head's two halves."""
    return origin.swap_rows(heads, head_dim // 2, 2, 1)


LLAMA = Architecture(_llama, _restore, {"ffn_gate_inp": "block_sparse_moe.gate"})
GRANITE = Architecture(_granite, _restore)
SMOLLM3 = Architecture(_smollm3, _restore)
