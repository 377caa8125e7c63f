"""Phi-3, 3.5 and 4, whose projections are fused in the file as in transformers."""

from tokenloom_worker.checkpoint.gguf.architectures.header import Config, Header, common
from tokenloom_worker.checkpoint.gguf.architectures.layers import Architecture, Layer, join
from tokenloom_worker.checkpoint.gguf.architectures.rope import rope_parameters


def _config(header: Header) -> Config:
    config, rope = common(header, "phi3"), rope_parameters(header)
    original = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    return config | {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,  # transformers prefers this to RoPE's own
        "sliding_window": header.count("attention.sliding_window", 0) or None,
    }


def _restore(layer: Layer, config: Config) -> None:
    """llama.cpp also accepts a file with separate q, k and v."""
    join(layer, "self_attn.qkv_proj.weight", *(f"self_attn.{x}_proj.weight" for x in "qkv"))


PHI3 = Architecture(_config, _restore, {"ffn_up": "mlp.gate_up_proj"})
