"""The residual stream: how a sublayer reads it, and how its result is added."""

from typing import Generic

from tokenloom_worker.kernels.interface import Activation, ImageUse, Matrix, Norm, Rows
from tokenloom_worker.models.recording.recorder import Recorder
from tokenloom_worker.models.spec import LinearSpec, NormSpec, StreamMixSpec


class Residual(Generic[Matrix, Rows]):
    def __init__(self, recorder: Recorder[Matrix, Rows]) -> None:
        self._recorder, self._graph = recorder, recorder.graph
        self._width, self._scale = recorder.spec.width, recorder.spec.residual_scale
        self.own = recorder.own_rows("residual", self._width)  # this rank's columns

    def embed(self, table: Matrix, scale: float, images: ImageUse | None) -> None:
        self._graph.embed(table, self.own, scale)
        if images:
            self._graph.embed_images(self.own, images)

    def read(self, mix: StreamMixSpec | None = None) -> Rows:
        """The next sublayer's input."""
        return self._graph.joined(self.own, self._width)

    def add_product(self, part: Rows, projection: LinearSpec, norm: NormSpec | None) -> None:
        x = self._graph.joined(part, projection.inputs)
        if norm is None:
            self._graph.add_linear(x, self._recorder.matrix(projection), self.own, self._scale)
        else:
            self.add(self._recorder.product("branch", x, projection), norm)

    def add(self, branch: Rows, norm: NormSpec | None) -> None:
        if norm is None:
            self._graph.add(branch, self.own, self._scale)
            return
        whole = self._graph.joined(branch, self._width)
        self._graph.add_norm(whole, self._recorder.weights.norm(norm), self.own, self._scale)


class Streams(Residual[Matrix, Rows]):
    """Several residual streams, side by side. See StreamMixSpec."""

    def __init__(self, recorder: Recorder[Matrix, Rows], count: int) -> None:
        super().__init__(recorder)
        self._count = count
        self._all = recorder.rows("streams", count * self._width)

    def embed(self, table: Matrix, scale: float, images: ImageUse | None) -> None:
        super().embed(table, scale, images)
        for stream in self._parts(self._all):
            self._graph.copy(self.own, stream)

    def read(self, mix: StreamMixSpec | None = None) -> Rows:
        assert mix
        r, graph, share = self._recorder, self._graph, 1 / self._count
        norm, normed = r.weights.norm(mix.norm), r.rows("normed streams", mix.norm.width)
        graph.rms_norm(self._all, Norm(norm.weight, norm.epsilon, self._width), normed)
        if mix.inject:
            self._injection = r.product("injection", normed, mix.inject)
            graph.scale(self._injection, share)
        graph.scale(low := r.product("low rank", normed, mix.down), share)
        graph.gate(low, low, Activation.SIGMOID)
        graph.gate(normed, r.product("gate", low, mix.up), Activation.SIGMOID)
        first, *others = self._parts(normed)
        graph.copy(first, self.own)
        for other in others:
            graph.add(other, self.own, 1)
        graph.scale(self.own, share)
        return self.own

    def add_product(self, part: Rows, projection: LinearSpec, norm: NormSpec | None) -> None:
        self.add(self._recorder.product("branch", part, projection), norm)

    def add(self, branch: Rows, norm: NormSpec | None) -> None:
        assert norm is None
        graph = self._graph
        for index, stream in enumerate(self._parts(self._all)):
            graph.copy(branch, self.own)
            graph.gate(self.own, graph.columns(self._injection, index, 1), Activation.SIGMOID)
            graph.add(self.own, stream, 2)

    def _parts(self, x: Rows) -> list[Rows]:
        return [self._graph.columns(x, n * self._width, self._width) for n in range(self._count)]
