"""Qwen3, and the text half of Qwen3-VL: a norm on each head's query and key."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import DecoderSpec


def spec(config: Any) -> DecoderSpec:
    parts = Parts(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    slides = config.model_type == "qwen3"
    return parts.decoder(
        lambda index: parts.attention(
            index, window=parts.window(index) if slides else None, **parts.qk_norms(index)
        )
    )
