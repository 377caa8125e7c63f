"""Lays weights out for the kernels, in any of formats/.

A matrix [out, in] becomes out / LANES panels, padded with zero columns to whole
groups of two panels. In a gated matrix each group is a panel of the gate, then the matching
one of the up projection, so that one task has both factors of an output.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.kernels.cpu.formats import FORMATS, tag_of
from tokenloom_worker.kernels.cpu.ops.linear import GROUP_COLUMNS, Matrices
from tokenloom_worker.kernels.cpu.vector import LANES
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Linear, biases_of

_CACHE_LINE_BYTES = 64
_PIECE_PANELS = 32
_SLAB_FLOATS = 2**26
_FLOATS_IN_SLABS = range(2**20 - _CACHE_LINE_BYTES // 4, _SLAB_FLOATS // 8)


@dataclass(frozen=True)
class Packed:
    format: WeightFormat
    panels: torch.Tensor  # [panels, elements in one]
    bias: torch.Tensor | None  # float32, padded and ordered like the columns
    width: int  # outputs, without padding
    depth: int

    @property
    def groups(self) -> int:
        return len(self.panels) * LANES // GROUP_COLUMNS


def matrices_of(packed: Sequence[Packed]) -> Matrices:
    """For matrices of one shape and format, which the caller keeps alive."""
    first = packed[0]
    assert len({(m.format, m.width, m.depth) for m in packed}) == 1
    addresses = [(m.panels.data_ptr(), 0 if m.bias is None else m.bias.data_ptr()) for m in packed]
    table = np.array(addresses, np.int64)
    return Matrices(tag_of(first.format), table, first.groups, first.panels.shape[1])


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_zeros(floats: int) -> NDArray[np.float32]:
    """Starts on a cache line, and costs no memory until it is written."""
    spare = np.zeros(floats + _CACHE_LINE_BYTES // 4, np.float32)
    skip = -spare.ctypes.data % _CACHE_LINE_BYTES // 4
    return spare[skip : skip + floats]


class Slabs:
    """Memory for matrices, in few allocations.

    NumPy asks for huge pages for each array of 4 MiB or more, which costs the process two memory
    mappings. Linux allows 65,530 by default, and a model can have as many matrices in its experts.
    """

    def __init__(self) -> None:
        self._unused = aligned_zeros(0)

    def zeros(self, floats: int) -> NDArray[np.float32]:
        if floats not in _FLOATS_IN_SLABS:
            return aligned_zeros(floats)
        if len(self._unused) < floats:
            self._unused = aligned_zeros(_SLAB_FLOATS)
        taken = self._unused[:floats]
        self._unused = self._unused[round_up(floats, _CACHE_LINE_BYTES // 4) :]
        return taken


def pack(weight_format: WeightFormat, parts: Sequence[Linear], slabs: Slabs) -> Packed:
    def join(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]

    weight = join([part.weight for part in parts])
    biases = biases_of(parts)
    bias = _pad(join(biases), GROUP_COLUMNS) if biases else None
    return Packed(weight_format, _panels(weight, weight_format, slabs), bias, *weight.shape)


def pack_gated(weight_format: WeightFormat, gate: Linear, up: Linear, slabs: Slabs) -> Packed:
    def interleave(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        half = GROUP_COLUMNS // 2
        halves = [_pad(tensor, half).reshape(-1, half, *tensor.shape[1:]) for tensor in tensors]
        return torch.stack(halves, dim=1).flatten(0, 2)

    weight = interleave([gate.weight, up.weight])
    biases = biases_of([gate, up])
    bias = interleave(biases) if biases else None
    return Packed(weight_format, _panels(weight, weight_format, slabs), bias, *gate.weight.shape)


def _pad(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(tensor) % multiple
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def _panels(weight: torch.Tensor, weight_format: WeightFormat, slabs: Slabs) -> torch.Tensor:
    layout = FORMATS[weight_format]
    count, depth = round_up(len(weight), GROUP_COLUMNS) // LANES, weight.shape[1]
    size = layout.panel_elements(depth)
    memory = slabs.zeros(count * size * layout.storage.itemsize // 4)
    panels = torch.from_numpy(memory).view(layout.storage).view(count, size)
    # Piece by piece: a vocabulary is too large to copy.
    for index, piece in enumerate(weight.split(_PIECE_PANELS * LANES)):
        columns = _pad(piece, LANES).reshape(-1, LANES, depth)
        layout.fill(panels[index * _PIECE_PANELS :][: len(columns)], columns)
    return panels
