"""Turns a step's logits into tokens and scores, wherever the logits are."""

import time
from collections.abc import Iterator
from typing import Protocol

from tokenloom_worker.batch import Chunk, Floats, Network
from tokenloom_worker.engine.outputs import NOT_FINITE, Dropped, Sampled
from tokenloom_worker.engine.passes import run_passes
from tokenloom_worker.engine.sampling.sampler import sample
from tokenloom_worker.engine.sampling.scores import Score, score
from tokenloom_worker.engine.sequence import GuideError, Plan, Sequence


class Readout(Protocol):
    """Rows count through the logits of all the step's chunks."""

    @property
    def states(self) -> Floats: ...

    def token(self, row: int, sequence: Sequence) -> Sampled | Dropped: ...

    def score(self, row: int, token_id: int, top: int) -> Score | None: ...

    def logits(self, row: int, picked_ids: tuple[int, ...]) -> tuple[float, ...]: ...


class Runner(Protocol):
    """Runs steps in two halves, so that a GPU can work while the CPU does something else."""

    def launch(self, plan: Plan) -> None:
        """Queues the forward pass. May raise MemoryError."""

    def read_out(self, plan: Plan) -> Readout:
        """Queues the sampling of the last launched step, under the current parameters."""


def with_rows(plan: Plan) -> Iterator[tuple[Sequence, Chunk, range]]:
    row = 0
    for sequence, chunk in plan:
        yield sequence, chunk, range(row, row := row + chunk.logit_rows)


def scored_positions(sequence: Sequence, chunk: Chunk) -> range:
    """A position's logits score the token after it."""
    return sequence.unscored[: max(0, chunk.end + 1 - sequence.unscored.start)]


class HostRunner:
    """Runs whole steps of any network, and samples on the CPU."""

    def __init__(self, network: Network, vocab_size: int) -> None:
        self._network = network
        self._vocab_size = vocab_size

    def run(self, plan: Plan) -> tuple[Readout, dict[Sequence, Dropped]]:
        """The readout, which is valid until the next step, and the sequences that failed.

        The readout has no rows for a sequence that failed.
        """
        (logits, states), dropped = run_passes(self._network, plan)
        for sequence, _ in plan:
            sequence.sampling_seconds = 0
        # Columns beyond the tokenizer's vocabulary are padding, and must never be sampled.
        return _HostReadout(logits[:, : self._vocab_size], states), dropped


class _HostReadout:
    def __init__(self, logits: Floats, states: Floats) -> None:
        self._logits = logits
        self.states = states

    def token(self, row: int, sequence: Sequence) -> Sampled | Dropped:
        started = time.thread_time()
        sampled = self._sample(self._logits[row], sequence)
        sequence.sampling_seconds += time.thread_time() - started
        return sampled

    def _sample(self, logits: Floats, sequence: Sequence) -> Sampled | Dropped:
        top = sequence.top_logprobs
        try:
            token_id = sample(logits if top is None else logits.copy(), sequence)
        except GuideError as error:
            return Dropped("grammar_failed", str(error))
        if token_id is None:
            return NOT_FINITE
        return Sampled(token_id, None if top is None else score(logits, token_id, top))

    def score(self, row: int, token_id: int, top: int) -> Score | None:
        return score(self._logits[row], token_id, top)

    def logits(self, row: int, picked_ids: tuple[int, ...]) -> tuple[float, ...]:
        return tuple(self._logits[row, list(picked_ids)].tolist())
