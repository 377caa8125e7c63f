"""The contract between the tuned decoder and a device.

The decoder describes its forward pass once, by calling a Graph's operations in order. The graph
then runs that pass for every step, with no Python per layer.

Every operation is batch-invariant: the bits of an output row depend on that row's inputs alone,
never on the other rows, on how a prompt was chunked or on the number of threads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.batch import Network

Matrix = TypeVar("Matrix")  # weights in the device's own layout
Rows = TypeVar("Rows")  # activations: one row for each token of a step


@dataclass(frozen=True)
class Linear:
    weight: torch.Tensor  # [out, in]
    bias: torch.Tensor | None = None  # [out]


def biases_of(parts: Sequence[Linear]) -> list[torch.Tensor]:
    """In float32, with zeros for a part that has none. Empty if none has."""
    if all(part.bias is None for part in parts):
        return []
    return [torch.zeros(len(p.weight)) if p.bias is None else p.bias.float() for p in parts]


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor  # [width]
    epsilon: float


@dataclass(frozen=True)
class AttentionSpec:
    """What the attention of all layers has in common."""

    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    rotations: NDArray[np.float32]  # [positions, 2, head_dim / 2]: RoPE's cosines, then its sines


class Graph(Network, Protocol[Matrix, Rows]):
    def rows(self, width: int) -> Rows: ...

    def pack(self, *parts: Linear) -> Matrix:
        """One matrix whose outputs are those of `parts`, side by side."""

    def pack_gated(self, gate: Linear, up: Linear) -> Matrix: ...

    def embed(self, table: Matrix, out: Rows) -> None:
        """Looks tokens up in a packed [vocabulary, width] matrix, so a tied head needs no copy."""

    def joined(self, part: Rows, width: int) -> Rows:
        """The first `width` columns of every rank's `part`, side by side. One rank's is `part`."""

    def rms_norm(self, x: Rows, norm: Norm, out: Rows) -> None: ...

    def linear(self, x: Rows, matrix: Matrix, out: Rows) -> None: ...

    def add_linear(self, x: Rows, matrix: Matrix, total: Rows) -> None: ...

    def gated_linear(self, x: Rows, matrix: Matrix, out: Rows) -> None:
        """out = silu(gate(x)) * up(x), for a matrix from `pack_gated`."""

    def rotate_and_cache(self, qkv: Rows, layer: int, norms: tuple[Norm, Norm] | None) -> None:
        """Applies QK norm and RoPE in place, then writes keys and values to the layer's cache."""

    def attend(self, qkv: Rows, layer: int, window: int | None, out: Rows) -> None:
        """Causal attention over the cache. `window` counts the token itself."""

    def output(self, x: Rows, norm: Norm, head: Matrix) -> None:
        """Ends the pass: the logits of the rows that want them, joined from every rank's head."""

    @property
    def numerics(self) -> str:
        """Differs between any two graphs that could give different bits for the same model."""
