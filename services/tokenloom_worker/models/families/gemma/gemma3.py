"""Gemma 3: Gemma 2 with QK norms for capped scores, and a RoPE for each type of layer."""

from typing import Any

from tokenloom_worker.models.families.gemma.gemma2 import GemmaParts
from tokenloom_worker.models.rope import rope_of
from tokenloom_worker.models.spec import DecoderSpec


def spec(config: Any) -> DecoderSpec:
    parts = GemmaParts(config)
    ropes = {kind: rope_of(config, parts.head_dim, kind) for kind in set(config.layer_types)}
    return parts.decoder(
        lambda index: parts.attention(
            index, rope=ropes[config.layer_types[index]], **parts.qk_norms(index)
        ),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )
