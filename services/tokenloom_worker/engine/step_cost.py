"""Learns what steps cost on this machine, and from that what the next step can afford.

The cost model reads no clock: it is told the times. It affects when a token is computed, and never
which token is chosen.
"""

import math
from collections.abc import Sequence

from tokenloom_worker.batch import Chunk

# The gap that running streams should see while prompts are being read.
_STEP_SECONDS = 0.15
# A drafted token costs more than a prompt token, which needs no logits.
_DRAFT_MARKUP = 1.3
_STALE_AFTER_STEPS = 32
_LEAST_SAMPLING_SECONDS = 0.03


class StepCostModel:
    """Work is counted in tokens, and a later token weighs more because it attends to more."""

    def __init__(self, hidden_size: int) -> None:
        # About the position at which attention costs as much as the matrices.
        self._attention_break_even = 4 * hidden_size
        self._work_seconds = 0.0  # of one unit of work, lately
        self._best_work_seconds = math.inf
        self._decode_seconds = 0.0  # of a step that reads no prompt
        self._decoded_tokens = 0.0  # by such a step
        self._steps_since_decoding = 0
        self._host_seconds = 0.0  # from a GPU's results to the next launch

    @property
    def needs_a_decode_step(self) -> bool:
        """Whether to force a step with no prefill, so that the cost of decoding can be measured."""
        return self._steps_since_decoding >= (_STALE_AFTER_STEPS if self._decoded_tokens else 2)

    @property
    def sampling_seconds(self) -> float:
        """The time that one caller's sampling and grammars may take: half of a decode step."""
        return max(_LEAST_SAMPLING_SECONDS, self._decode_seconds / 2)

    def weight(self, position: int) -> float:
        return 1 + position / self._attention_break_even

    def work(self, chunk: Chunk) -> float:
        return len(chunk.token_ids) * self.weight((chunk.start + chunk.end) // 2)

    def prefill_seconds(self, start: int, end: int) -> float:
        """About how long these positions take to compute alone. 0 until a step has been seen."""
        if self._best_work_seconds == math.inf:
            return 0
        return (end - start) * self.weight((start + end) // 2) * self._best_work_seconds

    def prompt_work(self, decoding: Sequence[Chunk]) -> float:
        """The work that fits beside `decoding`. Prompts get half a step, even a slow step."""
        if not (decoding and self._work_seconds):
            return math.inf
        seconds = max(_STEP_SECONDS, 2 * self._decode_seconds)
        return seconds / self._work_seconds - sum(map(self.work, decoding))

    def min_acceptance(self, position: int) -> float:
        """How likely a drafted token must be, to save more time than it takes.

        The bar is low for a lone stream, whose steps wait for memory, and near 1 in a full batch.
        """
        if not self._decoded_tokens:
            return math.inf
        cost = _DRAFT_MARKUP * self.weight(position) * self._best_work_seconds
        return cost * self._decoded_tokens / self._decode_seconds

    def stall_tokens(self) -> float:
        """The tokens that a batch loses if a GPU has to wait for the host between two steps."""
        if not self._decoded_tokens:
            return 0
        return self._host_seconds * self._decoded_tokens / self._decode_seconds

    def observe_host(self, seconds: float) -> None:
        """The time to record a step, and to plan and launch another. Overlapping hides it."""
        self._host_seconds += 0.2 * (seconds - self._host_seconds)

    def observe(self, chunks: Sequence[Chunk], sampled: int, seconds: float) -> None:
        work_seconds = seconds / sum(map(self.work, chunks))
        if any(len(chunk.token_ids) > 1 + chunk.drafted for chunk in chunks):
            # Quick to slow down, and slower to speed up.
            self._work_seconds = max(work_seconds, (work_seconds + self._work_seconds) / 2)
            self._best_work_seconds *= 1.02  # so that a machine that has slowed is noticed
            self._steps_since_decoding += 1
            # Where a step has a high fixed cost, a smaller batch's time would starve the prompts.
            if sampled > 2 * self._decoded_tokens > 0:
                self._steps_since_decoding = _STALE_AFTER_STEPS
        else:
            smoothing = 0.2 if self._decoded_tokens and not self.needs_a_decode_step else 1
            self._steps_since_decoding = 0
            self._decode_seconds += smoothing * (seconds - self._decode_seconds)
            self._decoded_tokens += smoothing * (sampled - self._decoded_tokens)
        self._best_work_seconds = min(self._best_work_seconds, work_seconds)
