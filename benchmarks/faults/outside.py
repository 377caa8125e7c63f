"""Streams over two real llama-servers, while they and their workers are killed."""

import itertools
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from benchmarks.faults.outcome import outcome_row
from benchmarks.llama_cpp import MODEL, LlamaServer
from benchmarks.mesh import quiet_cluster
from benchmarks.section import Setup, Table
from harness.cluster import Cluster, eventually, listing

SLOTS = 4
# The model is so sure of these answers that a token lost or repeated at a seam changes the text.
# The emoji is three tokens.
REQUESTS: list[tuple[str, dict[str, Any]]] = [
    ("1, 2, 3,", {}),
    ("🦊" * 3, {}),
    ("a b c d e", {}),
    ("Monday Tuesday", {"regex": "( [A-Z][a-z]{2,5}day){1,20}"}),
]
FAULTS = ["engine killed", "worker killed", "engine killed", "worker drained"]


class Answer(NamedTuple):
    text: str
    tokens: int
    has_moved: bool


class Replica:
    def __init__(self, cluster: Cluster, setup: Setup) -> None:
        flags = ["--threads", 1, "--parallel", SLOTS, "--ctx-size", 512 * SLOTS]
        self.engine = LlamaServer(cluster, setup, setup.gguf("135M", "q8_0"), *flags)
        self.worker = self.engine.start_worker()

    def strike(self, fault: str) -> None:
        if fault == "engine killed":
            returns = self.worker.log.count("healthy again")
            self.engine.service.kill()
            time.sleep(1.5)  # so that even an idle worker notices
            self.engine.start()
            eventually(lambda: self.worker.log.count("healthy again") > returns, 120)
        else:
            self.worker.signal(signal.SIGKILL if fault == "worker killed" else signal.SIGTERM)
            self.worker.wait()
            self.worker = self.engine.start_worker()


class Callers:
    """The client library, the gateway's gRPC port and its HTTP port, in turn."""

    def __init__(self, cluster: Cluster, max_tokens: int) -> None:
        self.gateway = cluster.gateway()
        self.clients = [cluster.client(), cluster.client(self.gateway.grpc_address)]
        self._openai = self.gateway.openai(strict=False)
        self._options = {"model": MODEL, "temperature": 0, "max_tokens": max_tokens}

    def all_ready(self) -> bool:
        views = [listing(self.clients[0]), self.gateway.workers()]
        return all([worker["state"] for worker in view] == ["ready"] * 2 for view in views)

    def ask(self, index: int) -> Answer | Exception:
        prompt, options = REQUESTS[index % len(REQUESTS)]
        try:
            if index % 3 == 2:
                return self._over_http(prompt, options)
            generation = self.clients[index % 3].complete(prompt, **self._options, **options)
            text = "".join(delta.text for delta in generation)
            return Answer(text, len(generation.result().token_ids), bool(generation.moves))
        except Exception as error:
            return error

    def _over_http(self, prompt: str, options: dict[str, Any]) -> Answer:
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        text, has_moved = "", False
        for chunk in self._openai.completions.create(
            prompt=prompt, **self._options, **usage, extra_body=options
        ):
            has_moved |= "tokenloom_move" in chunk.model_extra
            text += "".join(choice.text for choice in chunk.choices)
        return Answer(text, chunk.usage.completion_tokens, has_moved)


def measure(setup: Setup) -> Table:
    streams = setup.sized(100, smoke=24, thorough=500)
    with quiet_cluster() as cluster, ThreadPoolExecutor(2 * SLOTS + 1) as pool:
        replicas, callers = [Replica(cluster, setup) for _ in range(2)], Callers(cluster, 32)
        eventually(callers.all_ready)
        undisturbed = list(map(callers.ask, range(len(REQUESTS))))
        assert all(isinstance(answer, Answer) for answer in undisturbed), undisturbed
        rng, faults, done = random.Random(1), Counter[str](), threading.Event()

        def sabotage() -> None:
            for fault in itertools.cycle(FAULTS):
                # One replica always stays: with none, new requests are rightly refused.
                eventually(callers.all_ready, 120)
                if done.wait(rng.uniform(2, 6)):
                    return
                faults[fault] += 1
                rng.choice(replicas).strike(fault)

        saboteur = pool.submit(sabotage)
        try:
            answers = list(pool.map(callers.ask, range(streams)))
        finally:
            done.set()
        saboteur.result()
    pairs = list(zip(answers, itertools.cycle(undisturbed)))
    failed = [got for got, _ in pairs if isinstance(got, Exception)]
    changed = [
        (got, wanted) for got, wanted in pairs if got not in failed and got[:2] != wanted[:2]
    ]
    faults["stream moved"] = sum(got.has_moved for got in answers if got not in failed)
    return [outcome_row(streams, failed, changed, faults)]
