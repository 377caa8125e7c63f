"""The residual stream: how a sublayer reads it, and how its result is added."""

from typing import Generic

from tokenloom_worker.kernels.interface import Matrix, Rows
from tokenloom_worker.models.recording.recorder import Recorder
from tokenloom_worker.models.spec import LinearSpec, NormSpec


class Residual(Generic[Matrix, Rows]):
    def __init__(self, recorder: Recorder[Matrix, Rows]) -> None:
        self._recorder, self._graph = recorder, recorder.graph
        self._width, self._scale = recorder.spec.width, recorder.spec.residual_scale
        self.own = recorder.own_rows("residual", self._width)  # this rank's columns

    def read(self) -> Rows:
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
