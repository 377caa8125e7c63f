"""Embedding and reranking through the gateway, beside sentence-transformers in this process."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import httpx2
import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.mesh import WORKER, gateway_for, quiet_cluster
from benchmarks.section import Setup, Table, figure, ratio
from harness.cluster import DIRECT

WORDS = ["sun", "road", "house", "tree", "water", "stone", "bird", "town", "field", "wind", "door"]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "which road leads to the stone house by the water"
RUNS = 5

Call = Callable[[list[str]], Any]


class Workload(NamedTuple):
    model: str
    calls: int
    texts: int  # in a call
    words: tuple[int, int]  # the fewest and the most in a text
    batch_sizes: tuple[int, ...]  # for sentence-transformers, whose default is 32


WORKLOADS = {
    "Embed 512 sentences a call": Workload(EMBEDDER, 1, 512, (5, 40), (16, 32, 64)),
    "Embed 64 passages a call": Workload(EMBEDDER, 1, 64, (80, 240), (2, 4, 8, 32)),
    "Embed 32 sentences a call": Workload(EMBEDDER, 8, 32, (5, 40), (8, 16, 32)),
    "Embed 1 sentence a call": Workload(EMBEDDER, 64, 1, (5, 40), (32,)),
    "Rerank 100 passages a call": Workload(RERANKER, 1, 100, (40, 160), (4, 8, 16, 32)),
}


def measure(setup: Setup) -> Table:
    rng, runs, table = random.Random(0), setup.sized(RUNS, smoke=1), []
    with quiet_cluster() as cluster, httpx2.Client(**DIRECT) as http:
        workers = [cluster.worker(model, command=WORKER) for model in (EMBEDDER, RERANKER)]
        embedder, reranker = SentenceTransformer(EMBEDDER), CrossEncoder(RERANKER)
        gateway = gateway_for(cluster, workers)
        client = gateway.openai(strict=False)

        def embed(texts: list[str]) -> list[list[float]]:
            reply = client.embeddings.create(model=EMBEDDER, input=texts)
            return [entry.embedding for entry in reply.data]

        def rerank(texts: list[str]) -> list[float]:
            body = {"model": RERANKER, "query": QUERY, "documents": texts}
            results = http.post(f"{gateway.url}/v1/rerank", json=body).json()["results"]
            return [r["relevance_score"] for r in sorted(results, key=lambda r: r["index"])]

        def predict(texts: list[str], batch_size: int) -> Any:
            return reranker.predict([(QUERY, text) for text in texts], batch_size=batch_size)

        sides = {EMBEDDER: (embed, embedder.encode), RERANKER: (rerank, predict)}
        for name, workload in WORKLOADS.items():
            calls = [
                [" ".join(rng.choices(WORDS, k=rng.randint(*workload.words))) for _ in range(count)]
                for count in [setup.sized(workload.texts, smoke=2)] * setup.sized(workload.calls, 1)
            ]
            ours, peer = sides[workload.model]
            peers = {size: partial(peer, batch_size=size) for size in workload.batch_sizes}
            table.append({"Workload": name} | _compare(ours, peers, calls, runs))
    return table


def _compare(
    ours: Call, peers: dict[int, Call], calls: list[list[str]], runs: int
) -> dict[str, str]:
    for call in (ours, *peers.values()):  # a first call is slow
        call(calls[0][:2])
    speeds = {size: _timed(peer, calls)[0] for size, peer in peers.items()}
    best = max(speeds, key=speeds.__getitem__)
    turns = [[_timed(call, calls) for call in (ours, peers[best])] for _ in range(runs)]
    mine, theirs = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
    return {
        "Texts/s": figure(mine),
        "sentence-transformers": figure(theirs),
        "Its batch size": str(best),
        "Ratio": ratio(mine / theirs),
        "Largest difference": f"{np.abs(turns[0][0][1] - turns[0][1][1]).max():.0e}",
    }


def _timed(call: Call, calls: list[list[str]]) -> tuple[float, Any]:
    time.sleep(0.1)  # the other side's threads spin for a while after their work
    started = time.perf_counter()
    outputs = [call(texts) for texts in calls]
    return sum(map(len, calls)) / (time.perf_counter() - started), np.concatenate(outputs)
