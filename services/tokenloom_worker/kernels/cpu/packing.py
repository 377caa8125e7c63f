"""Lays weights out for the kernels, in any of formats/.

A matrix [out, in] becomes out / LANES panels, padded with zero columns to whole
groups of two panels. In a gated matrix each group is a panel of the gate, then the matching
one of the up projection, so that one task has both factors of an output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.kernels.cpu.formats import FORMATS, tag_of
from tokenloom_worker.kernels.cpu.ops.linear import GROUP_COLUMNS, Matrices
from tokenloom_worker.kernels.cpu.vector import LANES
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Adaptable, Linear, biases_of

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
    order: torch.Tensor | None = None  # see Encoded
    # Further outputs, in other formats or orders. Each takes a product of its own.
    following: tuple["Packed", ...] = ()
    adaptable: Adaptable | None = None

    @property
    def groups(self) -> int:
        return len(self.panels) * LANES // GROUP_COLUMNS


def matrices_of(packed: Sequence[Packed]) -> Matrices:
    """For matrices of one shape and format, which the caller keeps alive."""
    first = packed[0]
    assert len({(m.format, m.width, m.depth) for m in packed}) == 1
    assert len(packed) == 1 or all(m.order is None and not m.following for m in packed)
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
    runs = (_joined(list(run)) for _, run in groupby(parts, _kind))
    first, *following = (_packed(weight_format, run, len(run.weight), slabs) for run in runs)
    return replace(first, following=tuple(following))


def pack_gated(weight_format: WeightFormat, gate: Linear, up: Linear, slabs: Slabs) -> Packed:
    def interleave(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        half = GROUP_COLUMNS // 2
        halves = [_pad(tensor, half).reshape(-1, half, *tensor.shape[1:]) for tensor in tensors]
        return torch.stack(halves, dim=1).flatten(0, 2)

    if _kind(gate) != _kind(up):
        return pack(weight_format, [gate, up], slabs)
    biases = biases_of([gate, up])
    bias = interleave(biases) if biases else None
    both = replace(gate, weight=interleave([gate.weight, up.weight]), bias=bias)
    return _packed(weight_format, both, len(gate.weight), slabs)


def _kind(part: Linear) -> object:
    return part.stored_as, part.order is not None and part.order.tolist()


def _joined(parts: Sequence[Linear]) -> Linear:
    weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
    biases = biases_of(parts)
    return replace(parts[0], weight=weight, bias=torch.cat(biases) if biases else None)


def _packed(weight_format: WeightFormat, linear: Linear, width: int, slabs: Slabs) -> Packed:
    weight, depth = linear.weight, linear.weight.shape[1]
    if linear.stored_as:
        weight_format, depth = linear.stored_as, round(depth / linear.stored_as.weight_bytes)
    layout = FORMATS[weight_format]
    count, size = round_up(len(weight), GROUP_COLUMNS) // LANES, layout.panel_elements(depth)
    memory = slabs.zeros(count * size * layout.storage.itemsize // 4)
    panels = torch.from_numpy(memory).view(layout.storage).view(count, size)
    # Piece by piece: a vocabulary is too large to copy.
    for index, piece in enumerate(weight.split(_PIECE_PANELS * LANES)):
        columns = _pad(piece, LANES).unflatten(0, (-1, LANES))
        layout.fill(panels[index * _PIECE_PANELS :][: len(columns)], columns)
    bias = None if linear.bias is None else _pad(linear.bias, GROUP_COLUMNS)
    order = None if linear.order is None else linear.order.long().contiguous()
    return Packed(weight_format, panels, bias, width, depth, order)


def _pad(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(tensor) % multiple
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
