"""A small request's first token beside one hostile caller, against a full batch of polite ones."""

import itertools
import statistics
import time
from contextlib import ExitStack

from benchmarks.mesh import REAL_WORKER, quiet_cluster
from benchmarks.section import Setup, Table
from harness.cluster import Gateway, eventually
from harness.loads import hostile

POLITE = 63  # the small request fills the batch
TITLES = {
    "every slot": "Endless generations for every slot",
    "urgent": "The same, at the most urgent priority",
    "flood": "A flood past the queue's limit",
    "long prompts": "Long prompts",
    "long contexts": "Generations at long contexts",
    "scored prompts": "Long prompts to score",
    "slow sampling": "Slow sampling",
    "slow masks": "Grammars with slow masks",
    "slow grammars": "Grammars that are slow to compile",
    "too long": "Prompts that are too long",
    "tokenizing": "Megabytes to tokenize",
    "detokenizing": "Megabytes to detokenize",
    "many turns": "Chats of thousands of turns",
    "embeddings": "Large embedding requests",
}
_numbers = itertools.count(10**6)


def first_tokens(gateway: Gateway, count: int) -> list[float]:
    client, waits = gateway.openai("small"), []
    for _ in range(count):
        prompt, began = hostile.words(24, next(_numbers)), time.perf_counter()
        client.completions.create(model="m", prompt=prompt, max_tokens=1)
        waits.append(time.perf_counter() - began)
        time.sleep(0.3 + waits[-1] % 0.1)  # so that it arrives at any point in a step
    return waits


def load_of(gateway: Gateway, field: str) -> int:
    return sum(w[field] for w in gateway.workers(headers={"authorization": "Bearer small"}))


def await_idle(gateway: Gateway) -> None:
    eventually(lambda: not load_of(gateway, "running") + load_of(gateway, "waiting"), 120)
    time.sleep(1)  # for text work that had begun


def among_the_polite(gateway: Gateway, count: int) -> list[float]:
    with ExitStack() as stack:
        for index in range(POLITE):
            body = {"prompt": hostile.words(24, index)} | hostile.ENDLESS
            load = hostile.Load(1, lambda n, body=body: body)
            stack.enter_context(hostile.applied(load, gateway.url, f"polite{index}"))
        eventually(lambda: load_of(gateway, "running") == POLITE, 120)
        first_tokens(gateway, 1)  # waits behind their prompts, which would raise the baseline
        time.sleep(4)
        return first_tokens(gateway, count)


def measure(setup: Setup) -> Table:
    requests, long_tokens, settle_seconds = setup.sized((7, 7000, 3), smoke=(1, 20, 0))
    loads = hostile.loads(long_tokens)
    keys = ",".join(["small", "hostile", *(f"polite{index}" for index in range(POLITE))])
    with quiet_cluster() as cluster:
        cluster.workers(1, "--name", "m", command=REAL_WORKER)
        gateway = cluster.gateway("--api-keys", keys)
        first_tokens(gateway, 2)
        polite = among_the_polite(gateway, requests)
        table = [_row(f"Nothing: {POLITE} polite callers fill the batch", polite, polite)]
        for name, load in loads.items():
            await_idle(gateway)
            with hostile.applied(load, gateway.url, "hostile") as statuses:
                if name == "long contexts":
                    eventually(lambda: load_of(gateway, "running") == POLITE + 1, 600)
                time.sleep(settle_seconds)
                waits = first_tokens(gateway, requests)
            print(f"  {name}: the hostile caller's statuses were {dict(statuses)}", flush=True)
            table.append(_row(TITLES.get(name, name), waits, polite))
    return table


def _row(title: str, waits: list[float], polite: list[float]) -> dict[str, str]:
    median, worst = statistics.median(waits), max(waits)
    return {
        "The hostile caller sends": title,
        "Median wait": f"{median:.2f} s",
        "Over the polite median": f"{median / statistics.median(polite):.2f}",
        "Worst wait": f"{worst:.2f} s",
        "Over the polite worst": f"{worst / max(polite):.2f}",
    }
