"""Ministral 8B: Mistral with a window in only some layers."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import DecoderSpec


def spec(config: Any) -> DecoderSpec:
    parts = Parts(config)
    return parts.decoder(lambda index: parts.attention(index, window=parts.window(index)))
