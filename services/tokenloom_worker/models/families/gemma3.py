"""Gemma 3: Gemma 2 with QK norms for capped scores, and a RoPE for each type of layer.

Of a checkpoint that also sees images, this is the text half.
"""

from dataclasses import replace
from typing import Any

from tokenloom_worker.models.families.gemma2 import GemmaParts
from tokenloom_worker.models.rope import rope_of
from tokenloom_worker.models.spec import DecoderSpec

_BESIDE_VISION = (
    ("model.", "language_model.model."),
    ("model.", "model.language_model."),
    ("model.", "language_model."),
    ("lm_head.", "language_model.lm_head."),
    ("model.", "model.model.language_model."),
    ("lm_head.", "model.lm_head."),
)


def spec(config: Any) -> DecoderSpec:
    if config.model_type == "gemma3":  # whose class in transformers caps no logits
        text, tied = spec(config.text_config), bool(config.tie_word_embeddings)
        return replace(text, tied=tied, logit_softcap=None, aliases=_BESIDE_VISION)
    parts = GemmaParts(config)
    ropes = {kind: rope_of(config, parts.head_dim, kind) for kind in set(config.layer_types)}
    return parts.decoder(
        lambda index: parts.attention(
            index, rope=ropes[config.layer_types[index]], **parts.qk_norms(index)
        ),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )
