"""The engine as other threads see it. Each call becomes a command for the engine's thread."""

from collections.abc import Callable
from functools import partial

from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.outputs import Outputs
from tokenloom_worker.engine.sampling.readout import HostRunner, Runner
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.engine.steps.core import Counts, EngineCore
from tokenloom_worker.engine.steps.overlapped import OverlappedDriver
from tokenloom_worker.engine.steps.serial import SerialDriver
from tokenloom_worker.engine.thread import ModelThread
from tokenloom_worker.prompt_images import PlacedImage


class Engine:
    """`publish` gets each step's outputs and `on_crash` a fatal error, on the engine's thread."""

    def __init__(
        self,
        runner: HostRunner | Runner,
        scheduler: Scheduler,
        publish: Callable[[Outputs], object],
        on_crash: Callable[[Exception], object],
    ) -> None:
        self.thread = thread = ModelThread(on_crash)
        self._core = EngineCore(scheduler, lambda outputs: thread.stopped or publish(outputs))
        if isinstance(runner, HostRunner):
            thread.start(SerialDriver(self._core, thread, runner).turn)
        else:
            thread.start(OverlappedDriver(self._core, thread, runner).turn)

    @property
    def counts(self) -> Counts:
        return self._core.counts

    def add(self, sequence: Sequence) -> None:
        self.thread.send(partial(self._core.add, sequence))

    def remove(self, sequence: Sequence) -> None:
        self.thread.send(partial(self._core.remove, sequence))

    def grant(self, sequence: Sequence, tokens: int) -> None:
        self.thread.send(partial(self._core.grant, sequence, tokens))

    def supply(self, sequence: Sequence, features: dict[PlacedImage, Floats]) -> None:
        """Answers a NeedsImages."""
        self.thread.send(partial(self._core.supply, sequence, features))

    def change(self, sequence: Sequence, params: SamplingParams, held: bool) -> None:
        self.thread.send(partial(self._core.change, sequence, params, held))
