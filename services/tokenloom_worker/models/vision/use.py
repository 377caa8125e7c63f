"""Finds out from transformers' model how its text half treats the tokens of an image."""

import inspect
from typing import Any

import torch

from tokenloom_worker.kernels.interface import ImageUse
from tokenloom_worker.models.spec import UnsupportedError

# A text half that takes any other input may get an image in some further way.
_KNOWN_INPUTS = frozenset(
    """
    attention_mask cache cache_position deepstack_visual_embeds input_ids inputs_embeds kwargs
    logits_to_keep output_attentions output_hidden_states past_key_values per_layer_inputs
    position_ids return_dict use_cache visual_pos_masks
    """.split()  # noqa: SIM905
)


def check_inputs(config: Any, model: Any) -> None:
    """Raises UnsupportedError if images reach the text half in a way that we do not know."""
    if not (hasattr(model.base_model, "get_image_features") and hasattr(config, "image_token_id")):
        raise UnsupportedError(f"{config.model_type} does not give its images tokens of their own")
    decoder = model.get_decoder()
    if unknown := sorted(inspect.signature(decoder.forward).parameters.keys() - _KNOWN_INPUTS):
        raise UnsupportedError(f"the text half of {config.model_type} takes {unknown[0]}")


def image_use(config: Any, model: Any) -> ImageUse:
    """`model` may have no text layers. Raises UnsupportedError for an unknown mask."""
    decoder = model.get_decoder()
    return ImageUse(
        early_layers=len(getattr(config.vision_config, "deepstack_visual_indexes", ())),
        rope_axes=_rope_axes(decoder) if hasattr(model.base_model, "get_rope_index") else (),
        both_ways_layers=_both_ways_layers(config, model),
    )


def _rope_axes(decoder: Any) -> tuple[int, ...]:
    """Turns a token along each axis alone, and sees which pairs move."""
    like = torch.zeros(1, device=decoder.device)
    _, sines = decoder.rotary_emb(like, torch.eye(3, device=like.device).long()[:, None])
    return tuple(sines[0, :, : sines.shape[-1] // 2].abs().argmax(dim=0).tolist())


def _both_ways_layers(config: Any, model: Any) -> frozenset[int]:
    text = config.get_text_config(decoder=True)
    if config.model_type == "gemma3":
        return frozenset(range(text.num_hidden_layers))
    if config.model_type in ("gemma4", "gemma4_unified"):
        kinds = text.layer_types if text.use_bidirectional_attention == "vision" else ()
        return frozenset(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    has_own_mask = hasattr(inspect.getmodule(model), "create_masks_for_vision_model")
    if has_own_mask or "token_type_ids" in inspect.signature(model.forward).parameters:
        raise UnsupportedError(f"{config.model_type} has a mask of its own for images")
    return frozenset()
