"""Ministral 3: Mistral with queries that grow past the length that it was first trained on."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import DecoderSpec


def spec(config: Any) -> DecoderSpec:
    parts, rope = Parts(config), config.rope_parameters
    beta = rope.get("llama_4_scaling_beta")
    growth = (beta, rope["original_max_position_embeddings"]) if beta else None
    return parts.decoder(
        lambda index: parts.attention(index, window=config.sliding_window, query_growth=growth)
    )
