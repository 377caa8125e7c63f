"""Qwen2, Qwen3 and Qwen3-MoE, whose tensors are stored as they are."""

from tokenloom_worker.checkpoint.gguf.architectures.header import Config, Header, common
from tokenloom_worker.checkpoint.gguf.architectures.layers import Architecture
from tokenloom_worker.checkpoint.gguf.architectures.rope import rope_parameters


def experts(header: Header) -> Config:
    """llama.cpp has experts in every layer, and always normalises the router's weights."""
    count, chosen = header.experts()
    inner = header.count("expert_feed_forward_length")
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": inner,
        "intermediate_size": inner,  # which no layer uses, and a file need not have
        "norm_topk_prob": True,
    }


def _qwen2(header: Header) -> Config:
    return common(header, "qwen2", rope_parameters=rope_parameters(header))


def _qwen3(header: Header) -> Config:
    return common(header, "qwen3", rope_parameters=rope_parameters(header))


def _qwen3_moe(header: Header) -> Config:
    return common(header, "qwen3_moe", rope_parameters=rope_parameters(header), **experts(header))


QWEN2 = Architecture(_qwen2)
QWEN3 = Architecture(_qwen3)
QWEN3_MOE = Architecture(_qwen3_moe)
