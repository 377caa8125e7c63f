"""A long context is ready on another replica before its stream has to move there."""

import signal
import time
from itertools import islice
from types import SimpleNamespace

import grpc
import pytest

from harness.cluster import SMOLLM, TOKENLOOM, Cluster, eventually
from harness.loads.streams import RawStream, channel_to
from harness.stub_worker import TokenCache
from tests.support.telemetry import Scrape
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.worker_pb2 import KvBlock, StandByRequest
from tokenloom.v1.worker_pb2_grpc import WorkerServiceStub
from tokenloom_worker.kv_cache import BLOCK_LAYOUT_VERSION
from tokenloom_worker.runtimes.native.standby.wire import checksum

PROMPT = [40 + index * 7 % 53 for index in range(1600)]
OPTIONS = {"seed": 5, "max_tokens": 300, "ignore_eos": True}
SLOW_PREFILL = ("--token-seconds", 0.001, "--metrics-port", 0)

HYBRID = ("--state-values", 2**22 + 9, "--max-running", 2)  # a state takes three messages
POOLS = {
    "only windows": ("--window", 200, "--no-full-layers"),
    "windowed hybrid": ("--window", 200, *HYBRID),
}


@pytest.fixture(scope="module")
def expected(mesh):
    return mesh.client.complete(PROMPT, **OPTIONS).result().token_ids


def begun(cluster, *flags, others=((),), prompt=PROMPT, **options):
    """A generation that waits for its reader, on the first of these workers."""
    (writer,), client = cluster.workers(1, *flags), cluster.client()
    generation = client.complete(prompt, **OPTIONS | options)
    replicas = [cluster.worker(*flags, *own) for own in others]
    next(generation)
    eventually(lambda: len(client.workers()) == 1 + len(replicas))
    return SimpleNamespace(generation=generation, writer=writer, replicas=replicas, client=client)


def load_at(client, worker):
    return next(listed.load for listed in client.workers() if listed.address == worker.address)


def cached_at(worker, ids, salt):
    spec = pb.GenerationSpec(
        prompt_token_ids={"ids": ids}, parameters={"max_tokens": 1}, cache_salt=salt
    )
    with RawStream(worker.address) as stream:
        stream.start(1, spec)
        return stream.until(1)[-1].finished.usage.cached_tokens


def computed(worker):
    """How many tokens of its generations' contexts the worker did not find in its cache."""
    scrape = Scrape(worker)
    return scrape("cache_lookup_tokens_total") - scrape("cache_hit_tokens_total")


def test_after_a_crash_the_stream_goes_to_the_replica_with_its_blocks(cluster, expected):
    run = begun(cluster, *SLOW_PREFILL, others=[(), ()], cache_salt="ours")
    (standby,) = eventually(
        lambda: [
            replica
            for replica in run.replicas
            if (load := load_at(run.client, replica)).standby_for
            and load.cache_tokens_copied >= len(PROMPT) + 112
        ]
    )
    cached = [cached_at(standby, PROMPT[:200], salt) for salt in ("theirs", "", "ours")]
    assert cached == [0, 0, 192]
    before = computed(standby)
    list(islice(run.generation, 20))

    run.writer.kill()

    assert run.generation.result().token_ids == expected
    assert [move.worker_address for move in run.generation.moves] == [standby.address]
    assert computed(standby) - before < 200


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.1])
def test_copies_stay_within_their_share_and_the_rest_is_computed(cluster, expected, share):
    run = begun(cluster, *SLOW_PREFILL, "--blocks", 400, "--kv-copy-share", share)
    (replica,), kept = run.replicas, int(400 * share) * 16
    eventually(lambda: load_at(run.client, replica).cache_tokens_copied == kept)
    with cluster.brake(after=0, seconds=0.05):  # longer than a worker takes to find its standby
        list(islice(run.generation, 130))
        eventually(lambda: load_at(run.client, run.writer).generated_tokens >= 180)
        run.writer.kill()

    assert run.generation.result().token_ids == expected
    assert Scrape(replica)("cache_hit_tokens_total") == kept


@pytest.mark.slow
@pytest.mark.parametrize("numerics", ["stub", "other"])
def test_a_draining_worker_writes_on_until_its_successor_has_the_context(
    cluster, expected, numerics
):
    flags = (*SLOW_PREFILL, "--kv-copy-share", 0)
    run = begun(cluster, *flags, others=[("--numerics", numerics)])
    (successor,) = run.replicas
    eventually(lambda: load_at(run.client, run.writer).paused)

    with cluster.brake(after=0, seconds=0.15):
        list(islice(run.generation, 128))  # so that the writer has credit, and is writing
        run.writer.signal(signal.SIGTERM)
        eventually(lambda: next(run.generation) and run.generation.moves)

    result, (move,) = run.generation.result(), run.generation.moves
    assert (result.token_ids, result.inexact) == (expected, numerics != "stub")
    assert Scrape(successor)("cache_hit_tokens_total") > len(PROMPT)
    # Blocks of other arithmetic are of no use, so then the successor reads the context itself.
    assert (computed(successor) > len(PROMPT)) == (numerics != "stub")
    assert (move.position > 132, run.writer.wait()) == (True, 0)


@pytest.mark.slow
@pytest.mark.parametrize("pools", POOLS.values(), ids=POOLS)
def test_after_a_crash_the_stream_goes_on_from_a_copied_window_or_state(cluster, expected, pools):
    run = begun(cluster, *SLOW_PREFILL, *pools)
    (standby,) = run.replicas
    eventually(lambda: load_at(run.client, standby).standby_for)
    copied = load_at(run.client, standby).cache_tokens_copied

    run.writer.kill()

    assert run.generation.result().token_ids == expected
    assert computed(standby) < 200
    assert copied < 400 if "--no-full-layers" in pools else copied >= len(PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("pools", [HYBRID, ()], ids=["the same", "other"])
def test_a_hybrid_is_handed_over_and_a_successor_with_other_pools_reads_ahead(
    cluster, expected, pools
):
    flags = (*SLOW_PREFILL, "--kv-copy-share", 0)
    (writer,), client = cluster.workers(1, *flags, *HYBRID), cluster.client()
    generation = client.complete(PROMPT, **OPTIONS)
    (successor,) = cluster.workers(1, *flags, *pools)
    eventually(lambda: len(client.workers()) == 2 and load_at(client, writer).paused)

    writer.signal(signal.SIGTERM)

    assert writer.wait() == 0
    assert generation.result().token_ids == expected
    assert Scrape(successor)("cache_hit_tokens_total") > len(PROMPT)
    assert (computed(successor) > len(PROMPT)) == (pools != HYBRID)


@pytest.mark.slow
def test_a_standby_that_dies_is_replaced(cluster, expected):
    run = begun(cluster, *SLOW_PREFILL)
    eventually(lambda: load_at(run.client, run.replicas[0]).cache_tokens_copied)
    run.replicas[0].kill()
    (second,) = cluster.workers(1, *SLOW_PREFILL)
    eventually(lambda: second.address in [worker.address for worker in run.client.workers()])
    eventually(lambda: load_at(run.client, second).cache_tokens_copied >= len(PROMPT))

    run.writer.kill()

    assert run.generation.result().token_ids == expected
    assert computed(second) < 200


@pytest.mark.slow
def test_a_drain_does_not_count_on_a_standby_that_has_just_frozen(cluster, expected):
    run = begun(cluster, *SLOW_PREFILL, "--grace-period", 35, others=[(), ()])
    (frozen,) = eventually(lambda: [r for r in run.replicas if load_at(run.client, r).standby_for])
    (successor,) = set(run.replicas) - {frozen}
    time.sleep(2)  # a standby that has been listed for less is waited for in any case

    frozen.signal(signal.SIGSTOP)
    run.writer.signal(signal.SIGTERM)

    assert run.writer.wait() == 0
    assert run.generation.result().token_ids == expected
    assert [move.worker_address for move in run.generation.moves] == [successor.address]
    assert computed(successor) < 200


@pytest.mark.slow
def test_a_gateway_does_not_show_the_checksums_of_callers_generations(cluster):
    run, gateway = begun(cluster, *SLOW_PREFILL), cluster.gateway()
    (standby,), outsider = run.replicas, cluster.client(gateway.grpc_address)
    report = eventually(
        lambda: max(
            (w.report_number for w in run.client.workers() if w.load.standby_for), default=0
        )
    )

    eventually(
        lambda: any(
            worker.address == standby.address and worker.report_number >= report
            for worker in outsider.workers()
        )
    )

    assert not load_at(outsider, standby).standby_for


def test_a_damaged_or_foreign_copy_is_not_kept(mesh):
    size, digest = TokenCache.spec.block_bytes, bytes(range(32))
    ours = f"test/stub stub {BLOCK_LAYOUT_VERSION} int32 {size}"
    whole = KvBlock(data=bytes(size), checksum=checksum(digest, bytes(size)))
    damaged = [
        KvBlock(data=b"\1" + bytes(size - 1), checksum=whole.checksum),
        KvBlock(data=bytes(size - 4), checksum=checksum(digest, bytes(size - 4))),
        KvBlock(data=bytes(size), checksum=whole.checksum, index=1),
    ]
    with channel_to(mesh.worker.address) as channel:

        def held(block, block_format=ours):
            request = StandByRequest(block_format=block_format, digests=digest, blocks=[block])
            return WorkerServiceStub(channel).StandBy(request).held_blocks

        for block in damaged:
            with pytest.raises(grpc.RpcError, match="damaged copy of block"):
                held(block)
        assert held(whole, ours.replace("test/stub", "retrained")) == 0
        assert held(whole) == 1


@pytest.mark.slow
def test_a_real_model_goes_on_from_copied_blocks_with_the_same_tokens():
    with Cluster("--mesh-token", "secret") as cluster:
        flags = ("--threads", 1, "--metrics-port", 0, "--speculate", 0)
        workers = cluster.workers(2, *flags, command=[*TOKENLOOM, "worker", SMOLLM])
        client = cluster.client(token="secret")
        eventually(lambda: len(client.workers()) == 2)
        prompt, options = list(range(1000, 2200)), OPTIONS | {"max_tokens": 160}
        generation = client.complete(prompt, **options)
        twin = client.complete(prompt, **options)  # follows its prefix to the same worker
        address = generation.accepted.worker_address
        writer, standby = sorted(workers, key=lambda worker: worker.address != address)
        undisturbed = twin.result()
        eventually(lambda: load_at(client, standby).cache_tokens_copied >= len(prompt))

        writer.kill()

        assert generation.result().token_ids == undisturbed.token_ids
        assert generation.moves
        assert computed(standby) < 200
