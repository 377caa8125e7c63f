"""Qwen2 and 2.5: biases on the queries, keys and values."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import DecoderSpec


def spec(config: Any) -> DecoderSpec:
    parts = Parts(config, qkv_bias=True)
    return parts.decoder(lambda index: parts.attention(index, window=parts.window(index)))
