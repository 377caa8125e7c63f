"""Runs the same streams on a quiet mesh and on one whose processes keep dying."""

import itertools
import random
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.support.cluster import eventually, free_port

TOPICS = [
    "the harbour",
    "a winter garden",
    "鲸 and 🦊",
    "an old bridge",
    "copper",
    "the night train",
]
WORKERS = 3
FAULTS = ["SIGKILL", "SIGTERM", "SIGSTOP", "registry"]


@dataclass
class Outcome:
    streams: int
    failed: list
    different: list
    faults: Counter
    moved: int  # generations that the gateway lost a worker under, or was handed


def make_requests(count, max_tokens, seed):
    rng = random.Random(seed)
    for index in range(count):
        options = {
            "seed": index,
            "max_tokens": rng.randint(max_tokens // 2, max_tokens),
            "temperature": rng.choice([0, 0.8, 1.3]),
            "top_p": rng.choice([1, 0.9]),
            "repetition_penalty": rng.choice([1, 1.2]),
            "frequency_penalty": rng.choice([0, 0.3]),
            "stop": rng.choice([None, [" and the", "goHA"]]),
        }
        messages = [
            {"role": "user", "content": f"Story {index}: write about {rng.choice(TOPICS)}."}
        ]
        yield index, messages, options


class Chaos:
    def __init__(self, cluster, start_worker):
        self.cluster, self.start_worker = cluster, start_worker
        self.registries = [cluster.registry(port=free_port()) for _ in range(2)]
        self.workers = [start_worker() for _ in range(WORKERS)]
        self.gateway = cluster.gateway(healthy=False)
        eventually(lambda: len(self.gateway.workers()) == WORKERS, 300)
        self.openai = self.gateway.openai()
        self.clients = [cluster.client(), cluster.client(self.gateway.grpc_address)]

    def run(self, requests, streams, seed, pause_seconds):
        requests, faults, done = list(requests), Counter(), threading.Event()
        with ThreadPoolExecutor(streams) as pool, ThreadPoolExecutor(1) as saboteur:
            expected = list(pool.map(self.ask, requests))
            assert not [answer for answer in expected if isinstance(answer, Exception)]
            sabotage = saboteur.submit(
                self.sabotage, random.Random(seed), pause_seconds, faults, done
            )
            try:
                answers = list(pool.map(self.ask, requests))
                # Restarts can be slower than the streams, and every kind of fault must strike.
                while len(faults) < len(FAULTS) and not sabotage.done():
                    answers += pool.map(self.ask, requests[:streams])
                    expected += expected[:streams]
            finally:
                done.set()
            sabotage.result()
        failed = [answer for answer in answers if isinstance(answer, Exception)]
        different = [(a, e) for a, e in zip(answers, expected, strict=True) if a != e]
        return Outcome(len(answers), failed, different, faults, self.count_moved())

    def ask(self, request):
        """Text, finish reason and usage, by HTTP, the gRPC front door or the client library."""
        index, messages, options = request
        try:
            if index % 3 < 2:
                result = self.clients[index % 3].chat(messages, **options).result()
                tokens = result.usage.prompt_tokens, result.usage.completion_tokens
                return result.text, result.token_ids, result.finish_reason, tokens, result.inexact
            *chunks, last = self.openai.chat.completions.create(
                model="chaos",
                messages=messages,
                stream=True,
                stream_options={"include_usage": True},
                extra_body=options,
            )
            deltas = [(c.choices[0].delta.content, c.choices[0].finish_reason) for c in chunks]
            return deltas, last.usage.prompt_tokens, last.usage.completion_tokens
        except Exception as error:
            return error

    def sabotage(self, rng, pause_seconds, faults, done):
        rounds = (rng.sample(FAULTS, len(FAULTS)) for _ in itertools.count())
        for kind in itertools.chain.from_iterable(rounds):
            if done.wait(rng.uniform(0.2, 1) * pause_seconds):
                return
            faults[kind] += 1
            if kind == "registry":
                self.restart_registries(rng.sample([0, 1], rng.randint(1, 2)))
                continue
            # One worker always stays: with none, new requests are rightly refused.
            eventually(lambda: len(self.listed()) >= 2, 300)
            victim = rng.choice(self.listed())
            victim.signal(getattr(signal, kind))
            if kind == "SIGSTOP":
                done.wait(5)
                victim.signal(signal.SIGCONT)
            else:
                assert victim.wait() == (0 if kind == "SIGTERM" else -signal.SIGKILL)
                self.workers.append(self.start_worker())

    def restart_registries(self, indices):
        for index in indices:
            self.registries[index].kill()
        for index in indices:
            self.registries[index] = self.cluster.registry(port=self.registries[index].port)

    def listed(self):
        ids = {worker["id"] for worker in self.gateway.workers()}
        alive = [worker for worker in self.workers if worker.process.poll() is None]
        return [worker for worker in alive if any(f"{id_} ready" in worker.log for id_ in ids)]

    def count_moved(self):
        logs = self.gateway.log + "".join(worker.log for worker in self.workers)
        return sum(map(int, re.findall(r"(?:moving|leaving, with) (\d+) generations", logs)))
