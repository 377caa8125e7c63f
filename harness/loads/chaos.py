"""Runs the same streams on a quiet mesh and on one that is struck and abused."""

import itertools
import os
import random
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from harness.cluster import eventually, free_port
from harness.loads import hostile
from harness.tools import TOOLS

TOPICS = [
    "the harbour",
    "a winter garden",
    "鲸 and 🦊",
    "an old bridge",
    "copper",
    "the night train",
]
WORKERS = 3
DEATHS = ["SIGKILL", "SIGTERM", "SIGSTOP", "registry"]
FAULTS = [*DEATHS, "all paused", "starved"]
STORY = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
LOOK_AHEAD = {"properties": {"code": {"type": "string", "pattern": "(?=x)x+"}}}  # it is loosened
ODD_TOOL = {"type": "function", "function": {"name": "note", "parameters": LOOK_AHEAD}}
GRAMMARS = [
    {"json_schema": STORY},
    {"regex": "([A-Z][a-z]{2,9} ){3,20}End"},
    {"tools": TOOLS},
    {"tools": [*TOOLS, ODD_TOOL], "tool_choice": "required"},
]
POLITE_KEY, HOSTILE_KEY = "polite", "hostile"


@dataclass
class Outcome:
    streams: int
    failed: list
    different: list
    faults: Counter
    loads: Counter  # how often the hostile caller took each up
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
        if rng.random() < 0.4:
            options |= {"stop": None, **rng.choice(GRAMMARS)}
        messages = [
            {"role": "user", "content": f"Story {index}: write about {rng.choice(TOPICS)}."}
        ]
        yield index, messages, options


class Chaos:
    def __init__(self, cluster, start_worker):
        self.cluster, self.start_worker = cluster, start_worker
        self.registries = [cluster.registry(port=free_port()) for _ in range(2)]
        self.workers = [start_worker() for _ in range(WORKERS)]
        self.gateway = cluster.gateway("--api-keys", f"{POLITE_KEY},{HOSTILE_KEY}", healthy=False)
        eventually(lambda: len(self.listed()) == WORKERS, 300)
        self.openai = self.gateway.openai(POLITE_KEY)
        door = cluster.client(self.gateway.grpc_address, token=POLITE_KEY)
        self.clients = [cluster.client(), door]

    def run(self, requests, streams, seed, pause_seconds, kinds=FAULTS, loads=None):
        """`loads` are a hostile caller's, by name. It takes them up in turn."""
        requests, faults, taken_up, done = list(requests), Counter(), Counter(), threading.Event()
        with ThreadPoolExecutor(streams) as pool, ThreadPoolExecutor(2) as saboteur:
            expected = list(pool.map(self.ask, requests))
            assert not [answer for answer in expected if isinstance(answer, Exception)]
            sabotage = saboteur.submit(
                self.sabotage, random.Random(seed), kinds, pause_seconds, faults, done
            )
            abuse = saboteur.submit(self.abuse, loads or {}, 2 * pause_seconds, taken_up, done)
            try:
                answers = list(pool.map(self.ask, requests))
                # Restarts can be slower than the streams, and every kind of fault must strike.
                while len(faults + taken_up) < len(kinds) + len(loads or ()):
                    if sabotage.done() or (loads and abuse.done()):
                        break
                    answers += pool.map(self.ask, requests[:streams])
                    expected += expected[:streams]
            finally:
                done.set()
            sabotage.result()
            abuse.result()
        failed = [answer for answer in answers if isinstance(answer, Exception)]
        different = [(a, e) for a, e in zip(answers, expected, strict=True) if a != e]
        return Outcome(len(answers), failed, different, faults, taken_up, self.count_moved())

    def ask(self, request):
        """Text, finish reason and usage, by HTTP, the gRPC front door or the client library."""
        index, messages, options = request
        try:
            if index % 3 < 2:
                result = self.clients[index % 3].chat(messages, **options).result()
                tokens = result.usage.prompt_tokens, result.usage.completion_tokens
                answer = result.text, result.tool_calls, result.token_ids
                return answer, result.finish_reason, tokens, result.inexact
            *chunks, last = self.openai.chat.completions.create(
                model="chaos",
                messages=messages,
                stream=True,
                stream_options={"include_usage": True},
                extra_body=options,
            )
            deltas = [chunk.choices[0].model_dump() for chunk in chunks]
            return deltas, last.usage.prompt_tokens, last.usage.completion_tokens
        except Exception as error:
            return error

    def abuse(self, loads, seconds, taken_up, done):
        for name in itertools.cycle(loads):
            with hostile.applied(loads[name], self.gateway.url, HOSTILE_KEY):
                if done.wait(seconds):
                    return
            taken_up[name] += 1

    def sabotage(self, rng, kinds, pause_seconds, faults, done):
        rounds = (rng.sample(kinds, len(kinds)) for _ in itertools.count())
        for kind in itertools.chain.from_iterable(rounds):
            if done.wait(rng.uniform(0.2, 1) * pause_seconds):
                return
            faults[kind] += 1
            if kind == "registry":
                self.restart_registries(rng.sample([0, 1], rng.randint(1, 2)))
            elif kind == "starved":
                starve_the_processors(done, 2 * pause_seconds)
            else:
                # One worker always stays: with none, new requests are rightly refused.
                eventually(lambda: len(self.listed()) >= 2, 300)
                self.strike(kind, rng.choice(self.listed()), done)

    def strike(self, kind, victim, done):
        if kind == "SIGSTOP":
            pause([victim], done)
        elif kind == "all paused":
            for _ in range(2):
                pause(self.workers, done)
                done.wait(1)
        else:
            victim.signal(getattr(signal, kind))
            assert victim.wait() == (0 if kind == "SIGTERM" else -signal.SIGKILL)
            self.workers.append(self.start_worker())

    def restart_registries(self, indices):
        for index in indices:
            self.registries[index].kill()
        for index in indices:
            self.registries[index] = self.cluster.registry(port=self.registries[index].port)

    def listed(self):
        headers = {"authorization": f"Bearer {POLITE_KEY}"}
        ids = {worker["id"] for worker in self.gateway.workers(headers=headers)}
        alive = [worker for worker in self.workers if worker.process.poll() is None]
        return [worker for worker in alive if any(f"{id_} ready" in worker.log for id_ in ids)]

    def count_moved(self):
        logs = self.gateway.log + "".join(worker.log for worker in self.workers)
        return sum(map(int, re.findall(r"(?:moving|leaving, with) (\d+) generations", logs)))


def pause(workers, done):
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    done.wait(5)
    for worker in workers:
        worker.signal(signal.SIGCONT)


def starve_the_processors(done, seconds):
    """Eight busy processes for each core, which end by themselves should this one die."""
    spin = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    cores = len(os.sched_getaffinity(0))
    spinners = [subprocess.Popen([sys.executable, "-S", "-c", spin]) for _ in range(8 * cores)]
    done.wait(seconds)
    for spinner in spinners:
        spinner.kill()
        spinner.wait()
