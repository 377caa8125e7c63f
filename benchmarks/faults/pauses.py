"""How long an HTTP stream pauses when its worker is lost."""

import itertools
import statistics
import time
from collections.abc import Callable
from signal import SIGKILL, SIGSTOP, SIGTERM, Signals
from typing import NamedTuple

from benchmarks.mesh import REAL_WORKER, gateway_for, quiet_cluster
from benchmarks.section import Setup, Table
from harness.cluster import SMOLLM, Cluster, eventually

TOKENS_BEFORE = 30
TOKENS_AFTER = 250  # so that the answer outlasts a drain's wait for its successor
TITLES = {SIGKILL: "Killed (SIGKILL)", SIGTERM: "Drained (SIGTERM)", SIGSTOP: "Frozen (SIGSTOP)"}


class Answer(NamedTuple):
    text: str
    longest_gap: float
    moves: int


class TwoWorkers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._salts = cluster, itertools.count()
        workers = [cluster.worker(command=REAL_WORKER) for _ in range(2)]
        self._gateway = gateway_for(cluster, workers)
        self._workers = {worker.address: worker for worker in workers}

    def answer(self, context: int, strike: Callable[[str], object] = lambda _: None) -> Answer:
        """`strike` gets the worker's address, once the answer has reached that context."""
        reply = self._gateway.openai(strict=False).completions.with_raw_response.create(
            model=SMOLLM,
            prompt=list(range(1000, 1000 + context - TOKENS_BEFORE)),
            max_tokens=TOKENS_BEFORE + TOKENS_AFTER,
            seed=1,
            stream=True,
            # With a new salt, neither worker has anything cached.
            extra_body={"ignore_eos": True, "cache_salt": str(next(self._salts))},
        )
        text, arrivals, moves = "", [], 0
        for chunk in reply.parse():
            text += chunk.choices[0].text
            moves += "tokenloom_move" in chunk.to_json()
            arrivals.append(time.perf_counter())
            if len(arrivals) == TOKENS_BEFORE:
                strike(reply.headers["x-tokenloom-worker"])
        return Answer(text, max(b - a for a, b in itertools.pairwise(arrivals)), moves)

    def struck_answer(self, context: int, fault: Signals) -> Answer:
        def strike(address: str) -> None:
            struck.append(address)
            self._workers[address].signal(fault)

        if len(self._workers) < 2:
            [worker] = self._cluster.workers(1, command=REAL_WORKER)
            self._workers[worker.address] = worker
        eventually(lambda: {w["address"] for w in self._gateway.workers()} == self._workers.keys())
        struck: list[str] = []
        answer = self.answer(context, strike)
        self._workers.pop(struck[0]).kill()
        return answer


def measure(setup: Setup) -> Table:
    long_context, runs = setup.sized((7000, 2), smoke=(120, 1))
    table = []
    with quiet_cluster() as cluster:
        mesh = TwoWorkers(cluster)
        expected = {context: mesh.answer(context).text for context in (long_context, 100)}
        for fault, context in ((SIGKILL, long_context), (SIGTERM, long_context), (SIGSTOP, 100)):
            answers = [mesh.struck_answer(context, fault) for _ in range(runs)]
            gaps = [answer.longest_gap for answer in answers]
            assert all(answer.moves for answer in answers), "an answer ended before it could move"
            row = {
                "The worker is": TITLES[fault],
                "Context": f"{context:,}",
                "Runs": str(runs),
                "Mean pause": f"**{statistics.fmean(gaps):.2f} s**",
                "Worst": f"{max(gaps):.2f} s",
                "Answers changed": str(sum(a.text != expected[context] for a in answers)),
            }
            table.append(row)
    return table
