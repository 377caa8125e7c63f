"""One caller's load, beside another's requests, on real processes."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from harness.cluster import Cluster, eventually, idle, load_of
from harness.loads.streams import RawStream, spec
from harness.stub_worker import script
from tokenloom.v1 import generate_pb2 as pb

RUNNING, LIMIT = 4, 12
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
SMALL = {"prompt": "Hi", "max_tokens": 4}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def site():
    """Its endless answers would take five minutes."""
    with Cluster() as cluster:
        flags = "--max-running", RUNNING, "--max-waiting", LIMIT - RUNNING, "--step-seconds", 0.01
        cluster.only_worker = cluster.worker(*flags, "--max-model-len", 32_768)
        cluster.open, cluster.keyed = cluster.gateway(), cluster.gateway("--api-keys", "a,b,c")
        cluster.direct = cluster.client()
        yield cluster


@pytest.fixture(autouse=True)
def quiet(site):
    eventually(lambda: site.only_worker.process.poll() is None and idle(site.direct))


def hold(stream, count, first_id=1, priority=0, **fields):
    """Starts endless generations that never pause for their reader, and waits for acceptance."""
    endless = spec(**ENDLESS)
    endless.priority = priority
    for id_ in range(first_id, first_id + count):
        stream.start(id_, endless, window=10**6, **fields)
        assert stream.next(id_).HasField("accepted")


def failures(stream):
    stream.await_heartbeats(1)
    events = (event for events in stream.events.values() for event in events)
    return {event.id: event.failed.reason for event in events if event.HasField("failed")}


@pytest.mark.parametrize("priority", [0, -(10**9)])
def test_one_request_for_every_slot_stops_no_other(site, priority):
    started = site.direct.complete("Hi", **ENDLESS)
    next(started)
    body = {"prompt": "Hi", "n": 8, "priority": priority} | ENDLESS

    with started, site.open.stream("/v1/completions", body) as greedy:
        assert greedy.status_code == 200
        assert site.open.post("/v1/completions", SMALL).json()["usage"]["completion_tokens"] == 4
        assert len(list(islice(started, 200))) == 200


def test_a_key_that_fills_the_worker_is_refused_and_another_is_not(site):
    greedy = site.client(site.keyed.grpc_address, token="a")
    held = [greedy.complete("Hi", **ENDLESS) for _ in range(LIMIT)]

    statuses = [
        site.keyed.post("/v1/completions", SMALL, headers=bearer(key)).status_code for key in "ab"
    ]

    assert statuses == [429, 200]
    for generation in held:
        generation.cancel()


def test_the_greediest_callers_least_urgent_waiting_request_is_turned_away(site):
    with site.brake(after=0, seconds=0.2), RawStream(site.only_worker.address) as stream:
        hold(stream, 6, caller="greedy")
        hold(stream, 1, first_id=7, priority=5, caller="greedy")
        hold(stream, 3, first_id=8, caller="greedy")
        hold(stream, 2, first_id=11, priority=9, caller="modest")

        hold(stream, 1, first_id=13, caller="new")

        assert failures(stream) == {7: "overloaded"}


def test_an_urgent_request_displaces_a_waiting_one_which_gets_a_429(site):
    patient = {"prompt": "Hi", "priority": 10} | ENDLESS
    with ThreadPoolExecutor(1) as pool, RawStream(site.only_worker.address) as stream:
        hold(stream, LIMIT - 1, priority=5, streamed=True)
        waiting = pool.submit(site.open.post, "/v1/completions", patient)
        eventually(lambda: load_of(site.direct, "running", "waiting") == LIMIT)

        urgent = site.open.post("/v1/completions", SMALL)

        assert (urgent.status_code, waiting.result().status_code) == (200, 429)
        assert "more urgent" in waiting.result().json()["error"]["message"]
        assert failures(stream) == {}


def test_a_stream_that_has_its_status_is_never_turned_away(site):
    patient = {"prompt": "Hi", "priority": 10, "max_tokens": 3}
    with RawStream(site.only_worker.address) as stream:
        hold(stream, LIMIT - 1, priority=5, streamed=True)
        with site.open.stream("/v1/completions", patient) as waiting:
            urgent = site.open.post("/v1/completions", SMALL)
            for id_ in range(1, LIMIT):
                stream.send(id_, cancel=pb.Cancel())

            assert urgent.status_code == 200
            assert waiting.read().endswith(b"data: [DONE]\n\n")


def test_forged_resumes_shut_no_other_caller_out(site):
    accepted = site.direct.complete("Hi", **ENDLESS)
    accepted.cancel()
    eventually(lambda: idle(site.direct))
    with RawStream(site.only_worker.address) as stream:
        resume = pb.Resume(accepted=accepted.accepted)
        hold(stream, 2 * LIMIT, caller="greedy", resume=resume)
        stream.start(99, spec(), caller="greedy", resume=resume)

        assert stream.next(99).failed.reason == "overloaded"
        assert site.direct.complete(script("ok")).result().text == "ok"


def test_slow_grammars_hold_no_quick_one_up(site):
    with RawStream(site.only_worker.address) as stream:
        for id_ in range(1, 7):
            regex = spec()
            regex.output_format.regex = "a?" * 36_000 + str(id_)
            stream.start(id_, regex)
        assert "cannot be enforced" in stream.until(1)[-1].failed.message
        quick = spec(script("[]"))
        quick.output_format.json_schema = '{"type": "array"}'
        stream.start(7, quick)

        assert stream.until(7)[-1].HasField("finished")
        assert not (stream.events[5] or stream.events[6])
