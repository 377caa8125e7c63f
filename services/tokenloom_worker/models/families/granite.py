"""Granite 3: Llama with four multipliers."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import DecoderSpec


def spec(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    parts = Parts(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)
    return parts.decoder(
        lambda index: parts.attention(index, scale=config.attention_multiplier),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
