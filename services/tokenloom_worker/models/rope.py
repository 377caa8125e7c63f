"""Rotary position embeddings: their frequencies from a config, and the table that kernels read."""

from typing import Any

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenloom_worker.kernels.interface import Rotations
from tokenloom_worker.models.spec import RopeSpec, UnsupportedError

# Dynamic RoPE changes with each token, so cached keys would go stale. LongRoPE changes only once.
_FIXED_TYPES = ("default", "linear", "llama3", "proportional", "yarn")
_PIECE_POSITIONS = 4096  # bounds the float64 temporaries


def rope_of(
    config: Any, head_dim: int, layer_type: str | None = None, partial: bool = False
) -> RopeSpec:
    """`layer_type` is for a config that has RoPE parameters for each type of layer.

    `partial` is for a family that can leave the end of a head unrotated.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in _FIXED_TYPES and (kind != "longrope" or layer_type):
        raise UnsupportedError(f"{kind} RoPE scaling")
    rotated = int(head_dim * parameters.get("partial_rotary_factor", 1))
    # Proportional RoPE turns the whole head, though some pairs at a frequency of 0.
    if rotated != head_dim and kind != "proportional" and not (partial and 0 < rotated < head_dim):
        raise UnsupportedError("a partial_rotary_factor")
    if kind == "default":
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
        return RopeSpec(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    long = None
    if length := long_after(config):
        stretched, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length + 1)
        long = RopeSpec(tuple(stretched.tolist()), scale)
    return RopeSpec(tuple(frequencies.tolist()), scale, long)


def long_after(config: Any) -> int | None:
    """The length beyond which LongRoPE takes its second set of frequencies."""
    if config.rope_parameters.get("rope_type") != "longrope":
        return None
    return int(config.rope_parameters["original_max_position_embeddings"])


def rotations(rope: RopeSpec, positions: int) -> Rotations:
    # Angles are rounded to float32, as in training. Their sines are taken in float64 and rounded,
    # which hides the differences between one machine's libm and another's.
    frequencies = np.array(rope.frequencies, np.float32)
    table = np.empty((positions, 2, len(frequencies)), np.float32)
    for start in range(0, positions, _PIECE_POSITIONS):
        piece = table[start : start + _PIECE_POSITIONS]
        places = np.arange(start, start + len(piece), dtype=np.float32)
        angles = np.outer(places, frequencies).astype(np.float64)
        piece[:, 0], piece[:, 1] = np.cos(angles), np.sin(angles)
    table *= np.float32(rope.scale)
    return table
