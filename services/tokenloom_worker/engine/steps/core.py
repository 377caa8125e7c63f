"""The engine's state, and all that a step does except run the model. One thread owns the state."""

import time
from collections.abc import Callable
from typing import NamedTuple

from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.outputs import (
    Changed,
    Dropped,
    NeedsImages,
    Outputs,
    Queued,
    Sampled,
    Scheduled,
)
from tokenloom_worker.engine.sampling.readout import Readout
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import Plan, SamplingParams, Sequence
from tokenloom_worker.engine.steps.record import record_step
from tokenloom_worker.prompt_images import PlacedImage


class Counts(NamedTuple):
    running: int = 0
    waiting: int = 0
    paused: int = 0
    blocks_used: int = 0
    generated_tokens: int = 0


class EngineCore:
    def __init__(self, scheduler: Scheduler, publish: Callable[[Outputs], object]) -> None:
        self.counts = Counts()  # as of the last flush. Other threads may read this.
        self._scheduler = scheduler
        self._publish = publish
        self._outputs: Outputs = []
        self._unscheduled: set[Sequence] = set()  # sequences that have not had a step yet
        self._generated_tokens = 0

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def add(self, sequence: Sequence) -> None:
        self._unscheduled.add(sequence)
        self._outputs.append((sequence, Queued(self._scheduler.add(sequence))))

    def remove(self, sequence: Sequence) -> None:
        self._unscheduled.discard(sequence)
        self._scheduler.remove(sequence)
        sequence.adapter = None  # the sequence itself may linger until a garbage collection
        if sequence.images:
            sequence.images.forget_features()

    def grant(self, sequence: Sequence, tokens: int) -> None:
        sequence.credit += tokens
        self._scheduler.refresh(sequence)

    def change(self, sequence: Sequence, params: SamplingParams, held: bool) -> None:
        sequence.params, sequence.held = params, held
        self._scheduler.refresh(sequence)
        self._outputs.append((sequence, Changed()))

    def supply(self, sequence: Sequence, features: dict[PlacedImage, Floats]) -> None:
        for image, own in features.items():
            image.features = own
        sequence.awaits_images = False
        self._scheduler.refresh(sequence)

    def schedule(self, in_flight: Plan | None = None) -> Plan:
        """Also flushes, so that no output has to wait for the step."""
        plan = self._scheduler.schedule(in_flight)
        self._outputs += ((s, NeedsImages(images)) for s, images in self._scheduler.lacking.items())
        for sequence, chunk in plan if self._unscheduled else ():
            if sequence in self._unscheduled:
                self._unscheduled.remove(sequence)
                self._outputs.append((sequence, Scheduled(chunk.start, time.monotonic())))
        self.flush()
        return plan

    def record(self, plan: Plan, readout: Readout, started: float) -> None:
        """`started` is when the step began, by time.perf_counter."""
        outputs = record_step(self._scheduler, plan, readout)
        sampled = sum(isinstance(output, Sampled) for _, output in outputs)
        seconds = time.perf_counter() - started
        self._scheduler.cost_model.observe([chunk for _, chunk in plan], sampled, seconds)
        self._generated_tokens += sampled
        self._outputs += outputs

    def record_host_time(self, seconds: float) -> None:
        self._scheduler.cost_model.observe_host(seconds)

    def drop(self, dropped: dict[Sequence, Dropped]) -> None:
        for sequence, why in dropped.items():
            if self._scheduler.remove(sequence):
                self._outputs.append((sequence, why))

    def flush(self) -> None:
        scheduler = self._scheduler
        self.counts = Counts(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            paused=len(scheduler.paused),
            blocks_used=scheduler.cache.used,
            generated_tokens=self._generated_tokens,
        )
        if self._outputs:
            self._publish(self._outputs)
            self._outputs = []
