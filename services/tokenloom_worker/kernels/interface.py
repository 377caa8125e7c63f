"""The contract between the tuned decoder and a device.

The decoder describes its forward pass once, by calling a Graph's operations in order. The graph
then runs that pass for every step, with no Python per layer.

Every operation is batch-invariant: the bits of an output row depend on that row's inputs alone,
never on the other rows, on how a prompt was chunked or on the number of threads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_worker.batch import Network
from tokenloom_worker.kernels.formats import WeightFormat

Matrix = TypeVar("Matrix")  # weights in the device's own layout
Rows = TypeVar("Rows")  # activations: one row for each token of a step

Rotations = NDArray[np.float32]  # [positions, 2, rotated pairs]: RoPE's cosines, then its sines


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1
    SIGMOID = 2
    # gpt-oss's: g * sigmoid(1.702 g) * (up + 1), where g and up are clamped to a limit.
    CLAMPED_SWIGLU = 3


@dataclass(frozen=True)
class Linear:
    """The tensors may be mapped from a file, so a graph keeps only copies."""

    weight: torch.Tensor  # [out, in]
    bias: torch.Tensor | None = None  # [out]
    # With these two, `weight` is an Encoded's blocks. Only a CPU takes them.
    stored_as: WeightFormat | None = None
    order: torch.Tensor | None = None


def biases_of(parts: Sequence[Linear]) -> list[torch.Tensor]:
    """Copies in float32, with zeros for a part that has no bias. Empty if no part has one."""
    if all(part.bias is None for part in parts):
        return []
    return [
        torch.zeros(len(p.weight)) if p.bias is None else p.bias.to(torch.float32, copy=True)
        for p in parts
    ]


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor  # [width]
    epsilon: float
    group: int | None = None  # each run of this many columns is normalised on its own


@dataclass(frozen=True)
class HeadsShape:
    """Of one layer's attention. The heads are those of one rank."""

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # counts the token itself
    cache_of: int | None = None  # the layer whose keys and values it reads, if it has none
    index_values: int = 0  # that its indexer keeps for each token


@dataclass(frozen=True)
class RecurrenceShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution


@dataclass(frozen=True)
class CacheShape:
    """What a graph needs to lay out its cache."""

    layers: tuple[HeadsShape | RecurrenceShape, ...]
    context: int  # the most positions in a sequence
    long_after: int | None = None  # Rotations then go on with those of longer sequences
    dtype: str = "float32"  # of keys and values on a CPU, as --kv-cache-dtype spells it


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How scores choose experts and weigh them. models.spec.RouterSpec describes the fields."""

    chosen: int
    sigmoid: bool
    normalize: bool
    scale: float
    groups: int
    open_groups: int
    choice_bias: torch.Tensor | None
    expert_scales: torch.Tensor | None


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """See models.spec.IndexerSpec."""

    key_norm: Norm
    rotations: Rotations
    group: int
    chosen: int


@dataclass(frozen=True)
class Adaptable:
    """The projections in one matrix, of which a chunk's adapter may change some."""

    targets: tuple[int | None, ...]  # each one's number among the adapters' targets
    outputs: tuple[int, ...]
    most_rank: int


@dataclass(frozen=True, kw_only=True)
class ImageUse:
    """How a model treats an image's tokens, besides taking their embeddings from its tower."""

    early_layers: int = 0  # so many first layers add further features to their output
    rope_axes: tuple[int, ...] = ()  # for each rotated pair, which of three coordinates turns it
    both_ways_layers: frozenset[int] = frozenset()  # where a token also sees the rest of its run


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    gated: Sequence[Matrix]  # from `pack_gated`
    down: Sequence[Matrix]
    activation: Activation
    limit: float  # of CLAMPED_SWIGLU


class Graph(Network, Protocol[Matrix, Rows]):
    """A `softcap` c turns a value x into c * tanh(x / c), after it has been scaled."""

    def rows(self, width: int) -> Rows: ...

    def pack(self, weight_format: WeightFormat, *parts: Linear) -> Matrix:
        """One matrix whose outputs are those of `parts`, side by side.

        A part that is stored in a format keeps it.
        """

    def pack_gated(self, weight_format: WeightFormat, gate: Linear, up: Linear) -> Matrix: ...

    def embed(self, table: Matrix, out: Rows, scale: float) -> None:
        """Looks tokens up in a packed [vocabulary, width] matrix, so a tied head needs no copy."""

    def joined(self, part: Rows, width: int) -> Rows:
        """The first `width` columns of all ranks' parts, side by side. Unsplit, that is `part`."""

    def rms_norm(self, x: Rows, norm: Norm, out: Rows) -> None: ...

    def add_norm(self, x: Rows, norm: Norm, total: Rows, scale: float) -> None:
        """total += rms_norm(x) * scale. `x` is joined, and `total` has this rank's columns."""

    def linear(self, x: Rows, matrix: Matrix, out: Rows) -> None: ...

    def add_linear(self, x: Rows, matrix: Matrix, total: Rows, scale: float) -> None:
        """total += matrix(x) * scale"""

    def gated_linear(self, x: Rows, matrix: Matrix, out: Rows, activation: Activation) -> None:
        """out = activation(gate(x)) * up(x), for a matrix from `pack_gated`."""

    def rotate_and_cache(
        self, qkv: Rows, layer: int, norms: tuple[Norm, Norm] | None, rotations: Rotations | None
    ) -> None:
        """Applies QK norm and RoPE in place, then writes keys and values to the layer's cache."""

    def attend(
        self,
        qkv: Rows,
        layer: int,
        out: Rows,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        """Causal attention over the cache, within the layer's window."""

    def output(
        self, x: Rows, norm: Norm, head: Matrix, scale: float, softcap: float | None
    ) -> None:
        """Ends the pass: the logits of the rows that want them, joined from every rank's head."""


class FullGraph(Graph[Matrix, Rows], Protocol[Matrix, Rows]):
    """The further operations of an unsplit model on a CPU. Tensors are in float32."""

    def columns(self, x: Rows, first: int, width: int) -> Rows:
        """A view, for any operation but a product."""

    def output(
        self, x: Rows, norm: Norm | None, head: Matrix, scale: float, softcap: float | None
    ) -> None: ...

    def adaptable(self, matrix: Matrix, parts: Adaptable) -> Matrix:
        """A product with the result adds each row's low-rank update, before any activation."""

    def embed_images(self, out: Rows, use: ImageUse) -> None:
        """Puts embeddings in the rows of image tokens. `use` applies to all that follows."""

    def add_image_features(self, total: Rows, layer: int) -> None:
        """After one of the early layers."""

    def copy(self, x: Rows, out: Rows) -> None: ...

    def add(self, x: Rows, total: Rows, scale: float) -> None:
        """total += x * scale"""

    def scale(self, x: Rows, factor: float, by_position: torch.Tensor | None = None) -> None:
        """In place. `by_position` has a further factor for each position."""

    def gate(self, x: Rows, gate: Rows, activation: Activation) -> None:
        """x *= activation(gate). A gate of one column serves all."""

    def experts(
        self, x: Rows, scores: Rows, routing: Routing, experts: Experts[Matrix], out: Rows
    ) -> None:
        """Each row's weighted sum of the experts that its scores choose."""

    def select(self, x: Rows, layer: int, indexer: Indexer) -> None:
        """Limits the layer's `attend`, which follows. `x` has normed queries, and then a key."""

    def recur(
        self,
        inputs: Rows,
        layer: int,
        out: Rows,
        convolution: torch.Tensor,
        decay_rates: torch.Tensor,
        decay_bias: torch.Tensor,
    ) -> None:
        """Gated DeltaNet. `inputs` are all queries, keys, values, betas and decays, in that order.

        `convolution` is [channels, taps], and the others have a value for each value head.
        """
