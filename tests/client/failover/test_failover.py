"""A stream that has started finishes, with the same tokens, whichever worker dies."""

import signal
import time
from itertools import islice

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness.cluster import eventually, free_port, idle, listing, load_of, run
from harness.loads.streams import RawStream, channel_to, spec, tokens_of
from harness.models.vocabulary import ID
from harness.stub_worker import script
from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb

OPTIONS = {
    "seed": 11,
    "max_tokens": 400,
    "top_p": 0.9,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.1,
    "stop": ["go and on", "HA never"],
}


def writer_of(generation, workers):
    return next(w for w in workers if w.address == generation.accepted.worker_address)


def started(cluster, count, *flags, **client_options):
    workers, client = cluster.workers(count, *flags), cluster.client(**client_options)
    eventually(lambda: len(client.workers()) == count)
    return workers, client


def health_of(address):
    with channel_to(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return reply.ServingStatus.Name(reply.status)


SLOW_FAULTS = [pytest.param(s, marks=pytest.mark.slow) for s in (signal.SIGTERM, signal.SIGSTOP)]


@pytest.mark.parametrize("fault", [signal.SIGKILL, *SLOW_FAULTS], ids=repr)
def test_every_kind_of_caller_gets_the_undisturbed_result(cluster, fault):
    # Slow enough that the HTTP answer outlasts the next worker's start.
    (victim,), client = started(cluster, 1, "--step-seconds", 0.04)
    gateway = cluster.gateway()
    door = cluster.client(gateway.grpc_address)
    chat = {"model": "stub", "messages": [{"role": "user", "content": "Hi"}], "n": 2}
    chat |= {"extra_body": OPTIONS | {"max_tokens": 1000}}
    generations = [caller.complete("Hi", **OPTIONS) for caller in (client, door)]
    chunks = gateway.openai().chat.completions.create(**chat, stream=True)
    cluster.workers(1)
    eventually(lambda: len(client.workers()) == len(gateway.workers()) == 2)
    for generation in generations:
        next(generation)

    victim.signal(fault)

    texts = ["", ""]
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    results = [generation.result() for generation in generations]
    undisturbed = gateway.openai().chat.completions.create(**chat)
    assert texts == [choice.message.content for choice in undisturbed.choices]
    assert results == [client.complete("Hi", **OPTIONS).result()] * 2
    assert results[0].usage.completion_tokens == 400
    if fault == signal.SIGTERM:
        assert victim.wait() == 0
        assert "with 4 generations" in victim.log


def test_an_update_and_the_first_cached_count_survive(cluster):
    workers, client = started(cluster, 2)
    prompt = "a long prompt " * 9

    def updated():
        eventually(lambda: idle(client))  # or the last one's pause could pass for this one's
        generation = client.complete(prompt, **OPTIONS)
        eventually(lambda: load_of(client, "paused") == 1)
        assert generation.update(temperature=3, max_tokens=350, stop=[]) == 128  # its window
        return generation

    updated().result()
    expected, generation = updated().result(), updated()
    list(islice(generation, 150))
    writer_of(generation, workers).kill()

    assert generation.result() == expected
    assert (expected.usage.completion_tokens, expected.usage.cached_tokens) == (350, 112)


@pytest.mark.slow
def test_a_stream_waits_for_a_replica_with_the_same_weights(cluster):
    (first,), client = started(cluster, 1)
    expected = client.complete("Hi", **OPTIONS).result()
    generation = client.complete("Hi", **OPTIONS)
    cluster.workers(1, "--weights", "retrained")
    first.kill()
    cluster.worker()

    assert generation.result() == expected
    retrained = next(w for w in client.workers() if w.models[0].model_fingerprint == "retrained")
    assert retrained.load.generated_tokens == 0


@pytest.mark.slow
def test_equal_numerics_are_preferred_and_others_are_flagged(cluster):
    (first,), client = started(cluster, 1)
    generations = [client.complete("Hi", **OPTIONS) for _ in range(3)]
    cluster.worker("--numerics", "upgraded")
    same = cluster.worker()
    eventually(lambda: len(client.workers()) == 3)

    first.kill()
    assert [generation.result().inexact for generation in generations[:2]] == [False, False]
    same.kill()
    assert generations[2].result().inexact


def test_a_request_that_kills_workers_is_given_up(cluster):
    workers, client = started(cluster, 4)
    # A worker that dies before the client has heard from it is not held against the request.
    heard = set()
    while len(heard) < len(workers):
        heard.add(client.complete("Hi", max_tokens=1).accepted.worker_address)

    with pytest.raises(TokenloomError) as failure:
        client.complete(script(fault="exit")).result()

    assert (failure.value.reason, failure.value.retryable) == ("kills_workers", False)
    eventually(lambda: [worker.process.poll() for worker in workers].count(None) == 1)
    assert client.complete("Hi", max_tokens=3).result().finish_reason == "length"


@pytest.mark.slow
def test_tries_that_deliver_tokens_do_not_count(cluster):
    (worker,), client = started(cluster, 1)
    generation = client.complete("Hi", seed=1, max_tokens=1000)
    for _ in range(4):
        list(islice(generation, 200))  # more than a window, so some are this worker's
        worker.kill()
        worker = cluster.worker()

    assert generation.result() == client.complete("Hi", seed=1, max_tokens=1000).result()


@pytest.mark.slow
def test_a_frozen_worker_is_set_aside_and_comes_back(cluster):
    workers, client = started(cluster, 2)

    def writers():
        return {client.complete("Hi", max_tokens=1).accepted.worker_address for _ in range(10)}

    assert len(writers()) == 2
    workers[0].signal(signal.SIGSTOP)
    assert writers() == {workers[1].address}
    eventually(lambda: len(client.workers()) == 1)
    workers[0].signal(signal.SIGCONT)
    eventually(lambda: len(writers()) == 2)


def test_the_drain_command_moves_generations(cluster):
    workers, client = started(cluster, 2)
    generation = client.complete("Hi", **OPTIONS)

    done = run("drain", generation.accepted.worker_id, "--registry", cluster.addresses)

    assert (done.returncode, writer_of(generation, workers).wait()) == (0, 0)
    assert "draining 1 generations" in done.stdout
    assert generation.result() == client.complete("Hi", **OPTIONS).result()


def test_with_no_replica_a_leaving_worker_finishes_its_streams(cluster):
    (worker,), client = started(cluster, 1, "--step-seconds", 0.005)
    generation = client.complete("Hi", **OPTIONS)
    with RawStream(worker.address) as stream:
        # It never answers the Handoff. Its window keeps it from ending before the signal.
        stream.start(1, spec(**OPTIONS), window=300)
        stream.next(1)
        worker.signal(signal.SIGTERM)
        before = stream.until(1, "handoff")
        stream.start(2, spec())
        stream.send(1, grant=pb.Grant(tokens=100))
        with pytest.raises(TokenloomError) as refusal:
            client.complete("Hi")

        assert before[-1].handoff.position == len(tokens_of(before))
        assert generation.result().token_ids == tokens_of(before + stream.until(1))
        assert "go_away" in stream.notices
        assert stream.next(2).failed.retryable and refusal.value.retryable
    assert worker.wait() == 0


def test_the_grace_period_ends_with_an_explicit_error(cluster):
    (worker,) = cluster.workers(1, "--grace-period", 0.5, "--step-seconds", 0.05)
    with RawStream(worker.address) as stream:
        stream.start(1, spec())
        stream.next(1)
        worker.signal(signal.SIGTERM)
        failed = stream.until(1)[-1].failed

    assert (failed.code, failed.reason, worker.wait()) == (pb.CODE_UNAVAILABLE, "shut_down", 0)


def test_a_leaving_gateway_finishes_its_streams_and_refuses_new_ones(cluster):
    cluster.worker()
    gateway = cluster.gateway()
    body = {"prompt": script([ID["go"]] * 30, seconds=0.1), "max_tokens": 30}
    generation = cluster.client(gateway.grpc_address).complete("Hi", max_tokens=200)

    with gateway.stream("/v1/completions", body) as response:
        gateway.signal(signal.SIGTERM)
        eventually(lambda: gateway.get("/health").status_code == 503)
        refused = gateway.post("/v1/completions", body)
        text = response.read().decode()

    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert text.count('"go"') == 30 and text.endswith("[DONE]\n\n")
    assert len(generation.result().token_ids) == 200
    assert gateway.wait() == 0


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGINT, signal.SIGSTOP], ids=repr)
@pytest.mark.slow
def test_with_two_gateways_a_python_caller_outlives_either(cluster, fault):
    cluster.worker()
    first = cluster.gateway()
    port = free_port()
    client = cluster.client([first.grpc_address, f"127.0.0.1:{port}"])
    generation = client.complete("Hi", **OPTIONS)
    cluster.gateway("--grpc-port", port)
    eventually(lambda: len(client._mesh._directory.routes) == 2)

    first.signal(fault)

    assert generation.result() == client.complete("Hi", **OPTIONS).result()
    assert len(client.workers()) == 1


def test_a_stream_is_not_handed_to_a_replica_that_is_listed_but_dead(cluster):
    registry = cluster.registry()
    (leaving,), client = started(cluster, 1, replica_wait=0)
    generation = client.complete("Hi", **OPTIONS)
    (dead,) = cluster.workers(1)
    eventually(lambda: len(client.workers()) == 2)
    registry.kill()
    dead.kill()

    leaving.signal(signal.SIGTERM)
    leaving.logged("leaving")
    time.sleep(0.5)  # for the offer to arrive

    assert generation.result().usage.completion_tokens == 400
    assert leaving.wait() == 0


def test_a_replica_that_was_full_once_can_still_take_over(cluster):
    _, client = started(cluster, 1, "--max-running", 1, "--max-waiting", 0)
    generation = client.complete("Hi", **OPTIONS)
    (other,) = cluster.workers(1, "--max-running", 1, "--grace-period", 300)
    eventually(lambda: len(client.workers()) == 2)
    busy = [client.complete("Hi", **OPTIONS) for _ in range(3)]  # the last tries the full one first
    generation.result()

    for extra in busy[:-1]:
        extra.cancel()

    other.signal(signal.SIGTERM)

    assert other.wait() == 0
    assert busy[-1].result() == generation.result()


def test_a_crashed_engine_fails_its_calls_and_ends_the_worker(cluster):
    (worker,) = cluster.workers(1)
    with RawStream(worker.address) as stream:
        stream.start(1, spec(script(fault="raise")))
        failed = stream.until(1)[-1].failed

    assert (failed.reason, worker.wait()) == ("engine_crashed", 1)
    assert "scripted fault" in failed.message


@pytest.mark.slow
def test_a_wedged_engine_goes_unhealthy_and_a_busy_one_does_not(cluster):
    (worker,), client = started(cluster, 1, "--stall-timeout", 2)
    busy = client.complete(script(seconds=0.5), max_tokens=6)  # longer than the limit in all
    assert {health_of(worker.address) for _ in busy} == {"SERVING"}

    with RawStream(worker.address) as stream:
        stream.start(1, spec(script(fault="hang")))
        stream.next(1)
        stream.start(2, spec())
        assert {stream.until(id_)[-1].failed.reason for id_ in (1, 2)} == {"engine_stalled"}

    assert health_of(worker.address) == "NOT_SERVING"
    eventually(lambda: [entry["state"] for entry in listing(client)] == ["unhealthy"])
    assert worker.wait() == 1
