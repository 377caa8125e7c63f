"""Qwen3-MoE, and the text half of Qwen3-VL-MoE: Qwen3 with experts in most layers or in all."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.families.parts.experts import experts, moe, router
from tokenloom_worker.models.spec import DecoderSpec, MoeSpec


def has_experts(config: Any, index: int) -> bool:
    in_step = (index + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts and in_step and index not in config.mlp_only_layers)


def routed(parts: Parts, index: int, normalize: bool, transposed: bool | None = False) -> MoeSpec:
    stem, count = f"model.layers.{index}.mlp", parts.config.num_experts
    inner = parts.config.moe_intermediate_size
    return moe(
        parts,
        index,
        router(parts, f"{stem}.gate", count, normalize=normalize),
        experts(parts, f"{stem}.experts", count, inner, transposed=transposed),
    )


def spec(config: Any) -> DecoderSpec:
    parts = Parts(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    if config.model_type == "qwen3_moe":
        window, normalize, transposed = config.sliding_window, config.norm_topk_prob, False
    else:  # Qwen3-VL's stacks are transposed on the hub, and not in memory
        window, normalize, transposed = None, True, None
    return parts.decoder(
        lambda index: parts.attention(index, window=window, **parts.qk_norms(index)),
        lambda index: (
            routed(parts, index, normalize, transposed)
            if has_experts(config, index)
            else parts.mlp(index)
        ),
    )
