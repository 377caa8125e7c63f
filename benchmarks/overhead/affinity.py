"""The prefix hit rate of many conversations on four workers, beside round robin.

Turns alternate between two gateways. The best possible rate is that of one worker that sees every
request. Workers have the real scheduler and cache around a scripted network, a byte to a token.
"""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from benchmarks.mesh import quiet_cluster
from benchmarks.section import Setup, Table
from harness.cluster import Cluster, eventually
from tokenloom import Client

CONVERSATIONS, TURNS, AT_ONCE, WORKERS = 96, 6, 12, 4
WORDS = ["river", "market", "engine", "winter", "garden", "letter", "signal", "harbour", "forest"]
FLAGS = ["--step-seconds", 0.005, "--blocks", 20000]


def prose(seed: str, words: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def hit_rate(pick: Callable[[int], Client], conversations: int) -> float:
    def converse(number: int) -> tuple[int, int]:
        system = prose(f"system {number % 3}", 4)
        messages, cached, total = [{"role": "system", "content": system}], 0, 0
        for turn in range(TURNS):
            messages.append({"role": "user", "content": prose(f"{system} {number} {turn}", 20)})
            ascii_only = dict.fromkeys(range(102, 128), 20)
            result = (
                pick(number + turn).chat(messages, max_tokens=60, logit_bias=ascii_only).result()
            )
            messages.append({"role": "assistant", "content": result.text})
            cached, total = cached + result.usage.cached_tokens, total + result.usage.prompt_tokens
        return cached, total

    with ThreadPoolExecutor(AT_ONCE) as pool:
        cached, total = map(sum, zip(*pool.map(converse, range(conversations)), strict=True))
    return cached / total


def routed(cluster: Cluster) -> Callable[[int], Client]:
    cluster.workers(WORKERS, *FLAGS)
    clients = [cluster.client(cluster.gateway().grpc_address) for _ in range(2)]
    eventually(lambda: all(len(client.workers()) == WORKERS for client in clients))
    return lambda number: clients[number % 2]


def round_robin(cluster: Cluster, workers: int = WORKERS) -> Callable[[int], Client]:
    clients, turns = [], count()
    for _ in range(workers):  # each in a mesh of its own, so that no routing can help
        cluster.registries = []
        cluster.workers(1, *FLAGS)
        clients.append(cluster.client())
    return lambda number: clients[next(turns) % workers]


ROUTINGS = {
    "Best possible: one worker sees everything": lambda cluster: round_robin(cluster, 1),
    "tokenloom": routed,
    "Round robin": round_robin,
}


def measure(setup: Setup) -> Table:
    table, conversations = [], setup.sized(CONVERSATIONS, smoke=2)
    for name, start in ROUTINGS.items():
        with quiet_cluster() as cluster:
            share = hit_rate(start(cluster), conversations)
        table.append({"Routing": name, "Prompt tokens found in a cache": f"{share:.1%}"})
    return table
