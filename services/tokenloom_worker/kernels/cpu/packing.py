"""Lays weights out for the kernels, in the checkpoint's own precision.

A matrix [out, in] becomes panels [out / LANES, in, LANES], padded with zero columns to whole
groups of four panels. In a gated matrix each group is two panels of the gate, then the matching
two of the up projection, so that one task has both factors of an output.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.kernels.cpu.linear import GROUP_COLUMNS
from tokenloom_worker.kernels.cpu.vector import LANES
from tokenloom_worker.kernels.interface import Linear

_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Packed:
    panels: torch.Tensor
    bias: torch.Tensor | None  # float32, padded and ordered like the columns
    width: int  # outputs, without padding

    @property
    def groups(self) -> int:
        return len(self.panels) * LANES // GROUP_COLUMNS


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_zeros(floats: int) -> NDArray[np.float32]:
    """Starts on a cache line, and costs no memory until it is written."""
    spare = np.zeros(floats + _CACHE_LINE_BYTES // 4, np.float32)
    skip = -spare.ctypes.data % _CACHE_LINE_BYTES // 4
    return spare[skip : skip + floats]


def pack(parts: Sequence[Linear]) -> Packed:
    def join(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]

    weight = join([part.weight for part in parts])
    biases = _biases(parts)
    bias = _pad(join(biases), GROUP_COLUMNS) if biases else None
    return Packed(_panels(weight), bias, len(weight))


def pack_gated(gate: Linear, up: Linear) -> Packed:
    def interleave(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        half = GROUP_COLUMNS // 2
        halves = [_pad(tensor, half).reshape(-1, half, *tensor.shape[1:]) for tensor in tensors]
        return torch.stack(halves, dim=1).flatten(0, 2)

    weight = interleave([gate.weight, up.weight])
    biases = _biases([gate, up])
    return Packed(_panels(weight), interleave(biases) if biases else None, len(gate.weight))


def _biases(parts: Sequence[Linear]) -> list[torch.Tensor]:
    if all(part.bias is None for part in parts):
        return []
    return [torch.zeros(len(p.weight)) if p.bias is None else p.bias.float() for p in parts]


def _pad(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(tensor) % multiple
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def _panels(weight: torch.Tensor) -> torch.Tensor:
    columns, depth = round_up(len(weight), GROUP_COLUMNS), weight.shape[1]
    memory = aligned_zeros(columns * depth * weight.element_size() // 4)
    panels = torch.from_numpy(memory).view(weight.dtype).view(columns // LANES, depth, LANES)
    whole = len(weight) // LANES  # only the rest is padded: a vocabulary is too large to copy
    _fill(panels[:whole], weight[: whole * LANES])
    if len(weight) % LANES:
        _fill(panels[whole : whole + 1], _pad(weight[whole * LANES :], LANES))
    return panels


def _fill(panels: torch.Tensor, weight: torch.Tensor) -> None:
    count, depth, _ = panels.shape
    if weight.dtype == torch.bfloat16:  # columns i and i + 8 share a word; see tiles.py
        paired = weight.reshape(count, 2, LANES // 2, depth).permute(0, 3, 2, 1)
        panels.view(paired.shape).copy_(paired)
    else:
        panels.copy_(weight.reshape(count, LANES, depth).transpose(1, 2))
