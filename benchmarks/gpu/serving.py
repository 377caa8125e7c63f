"""Real workers behind a registry. The client library talks to them, so no gateway is needed."""

import sys
from pathlib import Path

from benchmarks.gpu.model import save_unless_there
from benchmarks.gpu.sizes import Sizes
from benchmarks.mesh import quiet_cluster
from harness.cluster import INTERPRETED_WORKER, TOKENLOOM, Cluster, Service, eventually
from tokenloom import Client
from tokenloom.v1.model_pb2 import CAPABILITY_BATCH_INVARIANT


def start_workers(
    cluster: Cluster, count: int, folder: Path, sizes: Sizes, *flags: object
) -> tuple[list[Service], Client]:
    command = [*TOKENLOOM, "worker"] if sizes.device.type == "cuda" else INTERPRETED_WORKER
    workers = cluster.workers(count, folder, *sizes.worker_flags, *flags, command=command)
    if any("the tuned decoder for GPUs" not in worker.log for worker in workers):
        sys.exit("a worker has fallen back to transformers: its log says why")
    client = cluster.client()
    eventually(lambda: len(client.workers()) == count)
    return workers, client


def require_batch_invariance(client: Client) -> None:
    if CAPABILITY_BATCH_INVARIANT not in client.describe().capabilities:
        sys.exit("the worker found that its logits depend on the batch, so it does not speculate")


def check_failover(folder: Path, sizes: Sizes) -> None:
    """Two workers share the card, so they get only a few layers."""
    save_unless_there(folder, sizes.excerpt(), sizes)
    options = {"max_tokens": sizes.failover_tokens, "temperature": 1, "seed": 1, "ignore_eos": True}
    with quiet_cluster() as cluster:
        workers, client = start_workers(cluster, 2, folder, sizes, "--kv-cache-gb", 0.25)
        expected = client.complete([5, 6], **options).result().token_ids
        generation = client.complete([5, 6], **options)
        next(generation)
        next(w for w in workers if w.address == generation.accepted.worker_address).kill()
        result = generation.result()
        if not generation.moves:
            sys.exit("the answer had ended before its worker was killed")
        same = result.token_ids == expected
        print(
            f"a stream lost its worker at token {generation.moves[0].position} of {len(expected)}, "
            f"and ended with {'the same' if same else 'other'} tokens"
        )
        require_batch_invariance(client)
        if not same or result.inexact:
            sys.exit("the failover was not exact")
