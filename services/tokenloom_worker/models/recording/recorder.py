"""What every part of the pass needs: the graph, this rank's weights, and shared buffers."""

from collections.abc import Callable
from typing import Any, Generic, cast

from tokenloom_worker.kernels.interface import (
    Adaptable,
    FullGraph,
    Graph,
    Linear,
    Matrix,
    Norm,
    Rows,
)
from tokenloom_worker.models.adapters import Targets
from tokenloom_worker.models.shards import Shard
from tokenloom_worker.models.spec import ExpertSpec, LinearSpec, MlpSpec, NormSpec
from tokenloom_worker.models.weights import DecoderWeights


class Recorder(Generic[Matrix, Rows]):
    def __init__(
        self,
        weights: DecoderWeights,
        shard: Shard,
        context: int,
        graph: Graph[Matrix, Rows],
        targets: Targets | None = None,
    ) -> None:
        self.weights, self.spec, self.shard, self.context = weights, weights.spec, shard, context
        # needs.py keeps a model from a graph that lacks one of its operations.
        self.graph = cast(FullGraph[Matrix, Rows], graph)
        self.tables: dict[object, Any] = {}  # by position, for the layers to share
        self.packed_weights = 0  # so far, of the whole model
        self._targets = targets
        self._buffers: dict[tuple[str, int], Rows] = {}

    def rows(self, purpose: str, width: int) -> Rows:
        """Layers share their buffers."""
        if (purpose, width) not in self._buffers:
            self._buffers[purpose, width] = self.graph.rows(width)
        return self._buffers[purpose, width]

    def own_rows(self, purpose: str, whole_width: int) -> Rows:
        return self.rows(purpose, self.shard.width_of(whole_width))

    def packed(self, role: str, pack: Callable[[], Matrix], *linears: LinearSpec) -> Matrix:
        """`pack` is not called, and so nothing is read, if the weight cache has the matrix."""
        matrix: Matrix = self.weights.part((role, linears), pack)
        self.packed_weights += sum(linear.outputs * linear.inputs for linear in linears)
        if (targets := self._targets) and any(linear in targets.numbers for linear in linears):
            numbers, outputs = map(targets.numbers.get, linears), (m.outputs for m in linears)
            parts = Adaptable(tuple(numbers), tuple(outputs), targets.most_rank)
            return self.graph.adaptable(matrix, parts)
        return matrix

    def matrix(self, linear: LinearSpec) -> Matrix:
        def pack() -> Matrix:
            own = self.shard.outputs(self.weights.linear(linear))
            return self.graph.pack(self.weights.format_of(linear), own)

        return self.packed("matrix", pack, linear)

    def side_by_side(self, own: Callable[[Linear], Linear], *linears: LinearSpec) -> Matrix:
        """Fuses `linears` into one matrix. `own` cuts this rank's part out of each."""

        def pack() -> Matrix:
            parts = (own(self.weights.linear(linear)) for linear in linears)
            return self.graph.pack(self.weights.shared_format(*linears), *parts)

        return self.packed("side by side", pack, *linears)

    def gated_matrix(self, mlp: MlpSpec | ExpertSpec) -> Matrix:
        def pack() -> Matrix:
            parts = (self.shard.outputs(self.weights.linear(part)) for part in (mlp.gate, mlp.up))
            return self.graph.pack_gated(self.weights.shared_format(mlp.gate, mlp.up), *parts)

        return self.packed("gated", pack, mlp.gate, mlp.up)

    def product(self, purpose: str, x: Rows, linear: LinearSpec) -> Rows:
        """`x` is joined, and the result has this rank's columns."""
        self.graph.linear(x, self.matrix(linear), out := self.own_rows(purpose, linear.outputs))
        return out

    def normed(self, x: Rows, norm: NormSpec | None, purpose: str = "normed") -> Rows:
        if norm is None:
            return x
        self.graph.rms_norm(x, self.weights.norm(norm), out := self.rows(purpose, norm.width))
        return out

    def norm_in_place(self, x: Rows, width: int, spec: NormSpec | None) -> None:
        """A norm that is narrower than `x` is applied to each head."""
        if spec:
            norm = self.weights.norm(spec)
            repeated = norm.weight.repeat(width // spec.width)
            self.graph.rms_norm(x, Norm(repeated, norm.epsilon, spec.width), x)
