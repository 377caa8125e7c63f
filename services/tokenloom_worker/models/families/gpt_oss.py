"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from typing import Any

from tokenloom_worker.kernels.interface import Activation
from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.families.parts.experts import experts, moe, router
from tokenloom_worker.models.spec import (
    AttentionSpec,
    DecoderSpec,
    LinearSpec,
    MoeSpec,
    Precision,
    TensorSpec,
    UnsupportedError,
)

_ALPHA = 1.702  # is part of CLAMPED_SWIGLU


def spec(config: Any) -> DecoderSpec:
    if (alpha := getattr(config, "swiglu_alpha", _ALPHA)) != _ALPHA:
        raise UnsupportedError(f"a swiglu_alpha of {alpha}")
    parts = Parts(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    count, inner = config.num_local_experts, config.intermediate_size

    def attention(index: int) -> AttentionSpec:
        sinks = TensorSpec(f"model.layers.{index}.self_attn.sinks", (config.num_attention_heads,))
        return parts.attention(index, window=parts.window(index), sinks=sinks)

    def mlp(index: int) -> MoeSpec:
        stem = f"model.layers.{index}.mlp"
        scores = LinearSpec(f"{stem}.router", count, parts.width, True, precision=Precision.FLOATS)
        layout: dict[str, Any] = {"bias": True, "interleaved": True, "transposed": True}
        return moe(
            parts,
            index,
            router(parts, scores.name, count, scores=scores),
            experts(parts, f"{stem}.experts", count, inner, **layout),
            activation=Activation.CLAMPED_SWIGLU,
            limit=getattr(config, "swiglu_limit", 7.0),
        )

    return parts.decoder(attention, mlp)
