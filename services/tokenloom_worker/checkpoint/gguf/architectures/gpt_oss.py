"""gpt-oss, whose experts transformers holds transposed, with gate and up rows interleaved."""

from dataclasses import replace

from tokenloom_worker.checkpoint.gguf.architectures.header import Config, Header, common
from tokenloom_worker.checkpoint.gguf.architectures.layers import (
    Architecture,
    Layer,
    change,
    fuse_experts,
    split_qkv,
)
from tokenloom_worker.checkpoint.gguf.architectures.rope import rope_parameters

_NAMES = {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}


def _config(header: Header) -> Config:
    count, chosen = header.experts()
    if (rope := rope_parameters(header))["rope_type"] == "yarn":
        rope["truncate"] = False  # not stored in GGUF. The published models have this value
    inner = header.count("expert_feed_forward_length")
    return common(header, "gpt_oss", intermediate_size=inner) | {
        "rope_parameters": rope,
        "sliding_window": header.count("attention.sliding_window"),
        "layer_types": header.layer_types(
            "sliding_attention", "attention.sliding_window_pattern", 2
        ),
        "num_local_experts": count,
        "num_experts_per_tok": chosen,
        "swiglu_limit": 7.0,  # not stored either
    }


def _restore(layer: Layer, config: Config) -> None:
    split_qkv(layer)
    fuse_experts(layer, "mlp.experts")
    inner = config["intermediate_size"]
    for name in ("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj_bias"):
        change(layer, name, lambda halves: halves.swap_rows(1, 2, inner, 1))
    for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
        change(layer, name, lambda stack: replace(stack, shape=stack.shape[::-1], transposed=True))


GPT_OSS = Architecture(_config, _restore, _NAMES)
