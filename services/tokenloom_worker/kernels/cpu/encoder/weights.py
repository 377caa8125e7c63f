"""What the encoder's kernels need of a model, and the layout in which they read its matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import LayerNorm, Linear, functional

from tokenloom_worker.kernels.cpu.encoder.linear import GROUP_COLUMNS, MOST_DEPTH
from tokenloom_worker.kernels.cpu.packing import aligned_zeros, round_up

_HUGE_PAGES_FLOATS = 2**24


@dataclass(frozen=True)
class Layer:
    """x = attention_norm(x + output(attention)), then x = final_norm(x + down(gelu(up(x))))."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    attention_norm: LayerNorm
    up: Linear
    down: Linear
    final_norm: LayerNorm


@dataclass(frozen=True)
class EncoderWeights:
    """In float32. A graph reads the tables and the norms in place, and copies the rest."""

    tables: Sequence[torch.Tensor]  # two or more. A token's embedding sums a row of each
    norm: LayerNorm  # of the embeddings
    layers: Sequence[Layer]
    heads: int
    # [heads, 2 * reach]: is added to a score, at reach + the query's position - the key's.
    distance_bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Matrix:
    slices: Sequence[NDArray[np.float32]]  # along the depth, each [groups, depth, GROUP_COLUMNS]
    bias: torch.Tensor


class Packer:
    """Puts matrices in few allocations, because NumPy asks for huge pages only for large ones."""

    def __init__(self) -> None:
        self._unused = aligned_zeros(0)

    def pack(self, *parts: Linear) -> Matrix:
        """The parts' outputs lie side by side, padded with zeros to whole groups."""
        weight = torch.cat([part.weight.detach() for part in parts])
        bias = torch.cat([part.bias.detach() for part in parts])
        missing = round_up(len(weight), GROUP_COLUMNS) - len(weight)
        groups = functional.pad(weight, (0, 0, 0, missing)).unflatten(0, (-1, GROUP_COLUMNS))
        slices = groups.mT.tensor_split(-(-weight.shape[1] // MOST_DEPTH), dim=1)
        return Matrix([self._copy(part) for part in slices], functional.pad(bias, (0, missing)))

    def _copy(self, tensor: torch.Tensor) -> NDArray[np.float32]:
        if len(self._unused) < (floats := tensor.numel()):
            self._unused = aligned_zeros(max(floats, _HUGE_PAGES_FLOATS))
        copy, self._unused = self._unused[:floats].reshape(tensor.shape), self._unused[floats:]
        torch.from_numpy(copy).copy_(tensor)
        return copy
