"""The text half of a checkpoint that also sees images."""

from dataclasses import replace
from typing import Any

import transformers

from tokenloom_worker.models.spec import DecoderSpec

_BESIDE_VISION = (
    ("model.", "model.language_model."),
    ("model.", "language_model.model."),
    ("model.", "language_model."),
    ("lm_head.", "language_model.lm_head."),
    ("model.", "model.model.language_model."),
    ("lm_head.", "model.lm_head."),
    ("model.", "model.text_model."),
)
# Their classes in transformers take logits straight from the head, whatever the text model would.
_PLAIN_HEADS = ("gemma3", "idefics3", "llava", "smolvlm")


def text_half(config: Any, text: DecoderSpec) -> DecoderSpec:
    """`text` is the spec of `config.text_config`."""
    # Where transformers has a class for the text half alone, that class reads only text_config.
    causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    alone = causal.get(config.model_type, "").endswith("ForCausalLM")
    tied = text.tied if alone else bool(config.tie_word_embeddings)
    if config.model_type in _PLAIN_HEADS:
        text = replace(text, logit_softcap=None, logit_scale=1.0)
    return replace(text, tied=tied, aliases=_BESIDE_VISION)
