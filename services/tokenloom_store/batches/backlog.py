"""The few lines of one batch that are in memory: due, being answered, or answered and unsaved."""

import heapq
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable

from tokenloom.internal.reasons import Reason
from tokenloom.v1 import batch_pb2 as pb
from tokenloom_store.batches import jsonl
from tokenloom_store.batches.jsonl import Line
from tokenloom_store.batches.lines import BYTES_PER_STEP, LINES_PER_STEP, Result, State

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.25, 15
# With so many lines waiting to be asked again, the trouble is not theirs, and no new line begins.
_MAX_RETRYING, _MAX_RETRYING_BYTES = 64, 16 * 2**20
# A line may be what kills its workers, and must not do so all night. Its last try runs alone, so
# that its neighbours are not blamed.
_CRASHES = (Reason.WORKER_LOST, Reason.ENGINE_CRASHED, Reason.ENGINE_STALLED)
_CRASHES_FORGIVEN = 2
# An upstream that is down makes its worker unhealthy, so this many failures point to the line.
_UPSTREAM_TRIES = 12


class Backlog:
    def __init__(self, owner: str, batch: pb.Batch) -> None:
        self.owner, self.batch_id, self.endpoint = owner, batch.id, batch.spec.endpoint
        self.known_models = frozenset(batch.spec.known_models)
        self.in_flight = 0  # counted by the dispatcher
        self.results: list[Result] = []
        self.unsaved_bytes = 0
        self.obstacle = ""  # the message of the last answer, if that was a transient failure
        self.crashes = Counter(dict(batch.progress.crashes))  # saved with the results
        self._held: set[int] = set()  # the numbers of all lines that are in memory
        self._fresh: deque[Line] = deque()
        self._retrying: list[tuple[float, int, Line]] = []  # a heap, by the time that each is due
        self._failures: Counter[int] = Counter()
        self._upstream_failures: Counter[int] = Counter()
        self._took_last_try = False

    @property
    def is_empty(self) -> bool:
        return not self._held

    @property
    def wants_more(self) -> bool:
        return len(self._fresh) < LINES_PER_STEP and _bytes_of(self._fresh) < BYTES_PER_STEP

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            if line.number not in self._held:
                self._held.add(line.number)
                self._fresh.append(line)

    def forget(self, models: Collection[str]) -> None:
        """Drops the waiting lines for these models. They are still pending in the database."""
        waiting = (*self._fresh, *(entry[2] for entry in self._retrying))
        self._held -= {line.number for line in waiting if line.model in models}
        self._fresh = deque(line for line in self._fresh if line.model not in models)
        self._retrying = sorted(entry for entry in self._retrying if entry[2].model not in models)

    def next_line(self) -> Line | None:
        line = self._first_due()
        if line and self.in_flight and (self._took_last_try or self._is_last_try(line)):
            return None
        return line

    def take(self, line: Line) -> None:
        """`line` is what `next_line` gave."""
        self._took_last_try = self._is_last_try(line)
        if self._fresh and self._fresh[0] is line:
            self._fresh.popleft()
        else:
            heapq.heappop(self._retrying)

    def put_back(self, line: Line) -> None:
        self._fresh.appendleft(line)

    def record(self, line: Line, answer: pb.BatchAnswer) -> None:
        self._limit_tries(line, answer)
        self.obstacle = answer.error.message if answer.retryable else ""
        if answer.retryable:
            pause = _FIRST_RETRY_SECONDS * 2 ** min(self._failures[line.number], 16)
            due_at = time.monotonic() + min(pause, _LAST_RETRY_SECONDS)
            self._failures[line.number] += 1
            heapq.heappush(self._retrying, (due_at, line.number, line))
            return
        for counts in (self._failures, self._upstream_failures, self.crashes):
            del counts[line.number]
        error = answer.error if answer.HasField("error") else None
        text = jsonl.result(self.batch_id, line, error, answer)
        usage = pb.BatchUsage()
        usage.CopyFrom(answer.usage)  # or it would keep its whole message alive
        state = State.FAILED if error else State.COMPLETED
        self.results.append(Result(line.number, state, text, usage))
        self.unsaved_bytes += len(text)

    def saved(self, count: int) -> None:
        for result in self.results[:count]:
            self._held.remove(result.number)
            self.unsaved_bytes -= len(result.text)
        del self.results[:count]

    def _is_last_try(self, line: Line) -> bool:
        return self.crashes[line.number] >= _CRASHES_FORGIVEN

    def _first_due(self) -> Line | None:
        if self._retrying and self._retrying[0][0] <= time.monotonic():
            return self._retrying[0][2]
        if not self._fresh or len(self._retrying) >= _MAX_RETRYING:
            return None
        is_stuck = _bytes_of(entry[2] for entry in self._retrying) >= _MAX_RETRYING_BYTES
        return None if is_stuck else self._fresh[0]

    def _limit_tries(self, line: Line, answer: pb.BatchAnswer) -> None:
        """Makes a failure final if the line itself seems to be its cause."""
        error = answer.error
        if error.code == Reason.UPSTREAM_FAILED:
            self._upstream_failures[line.number] += 1
            answer.retryable = self._upstream_failures[line.number] < _UPSTREAM_TRIES
        elif error.code in _CRASHES and self._is_last_try(line):
            answer.retryable, error.code = False, Reason.KILLS_WORKERS.value
            error.message = f"given up, since three tries lost a worker: {error.message}"
        elif error.code in _CRASHES:
            self.crashes[line.number] += 1


def _bytes_of(lines: Iterable[Line]) -> int:
    return sum(len(line.body) for line in lines)
