"""Readers that leave, stall or sit behind a proxy, and faults on the server's side."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from harness.brake import STANDSTILL
from harness.cluster import DIRECT, eventually, idle, load_of, settled_token_count
from harness.models.vocabulary import ID
from harness.stub_worker import script
from tests.support.nginx import start_nginx

GO = ID["go"]


def send(gateway, **body):
    """Sends a request on a socket with a small buffer, and reads nothing."""
    payload = json.dumps(body)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", gateway.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(payload)}\r\n\r\n"
    connection.sendall((head + payload).encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_while_queued_in_prefill_and_mid_answer(cluster, stream):
    cluster.worker("--max-running", 2, "--step-seconds", 0.2, "--max-model-len", 32000)
    gateway, client = cluster.gateway(), cluster.client()
    connections = []
    for count, prompt in enumerate(["Hi", "x" * 30000, "queued"], 1):
        connections.append(send(gateway, prompt=prompt, max_tokens=9999, stream=stream))
        eventually(lambda count=count: load_of(client, "running", "waiting") == count)

    for remaining in (2, 1, 0):
        connections.pop().close()
        eventually(lambda n=remaining: load_of(client, "running", "waiting") == n)

    eventually(lambda: idle(client))
    assert "Traceback" not in gateway.log


@pytest.mark.slow
def test_a_stalled_reader_costs_no_compute_and_is_dropped_in_the_end(cluster):
    cluster.worker("--max-model-len", 20000, "--reader-timeout", 6)
    gateway, client = cluster.gateway("--reader-timeout", 6), cluster.client()

    with send(gateway, prompt="Hi", logit_bias={GO: 100}, max_tokens=19000, stream=True):
        eventually(lambda: load_of(client, "paused") == 1)
        assert settled_token_count(client) < 1000
        assert load_of(client, "cache_tokens_used") == 0
        other = gateway.post("/v1/completions", {"prompt": "Hi", "max_tokens": 300})
        assert other.json()["usage"]["completion_tokens"] == 300
        eventually(lambda: idle(client))


def test_a_long_call_holds_up_neither_a_stream_nor_health(mesh):
    with send(mesh.gateway, prompt=script(seconds=0.02), max_tokens=4000):
        eventually(lambda: load_of(mesh.client, "running") == 1)

        assert len(mesh.client.complete("Hi", max_tokens=5).result().token_ids) == 5
        assert mesh.gateway.get("/health").status_code == 200
        eventually(lambda: load_of(mesh.client, "running") >= 1)
    eventually(lambda: idle(mesh.client))


def test_pings_are_comments_and_can_be_switched_off(mesh, cluster):
    def lines(gateway, step_seconds):
        body = {"prompt": script([GO]), "max_tokens": 1}
        with mesh.brake(seconds=step_seconds):  # until the first line, at most
            r = cluster.enter_context(gateway.stream("/v1/completions", body))
            first = next(rest := r.iter_lines())
        assert (r.headers["x-accel-buffering"], r.headers["cache-control"]) == ("no", "no-cache")
        assert "content-encoding" not in r.headers
        return [line for line in (first, *rest) if line]

    cluster.registries = [mesh.registry]
    pinged = lines(mesh.gateway, STANDSTILL)
    quiet = lines(cluster.gateway("--sse-ping-interval", 0), 0.8)

    assert pinged[0] == ": ping"
    assert all(line == ": ping" or line.startswith(("data: {", "data: [")) for line in pinged)
    assert all(line.startswith("data: ") for line in quiet)


def test_behind_nginx_events_are_not_buffered_and_an_idle_stream_survives(mesh, cluster, tmp_path):
    location = f"location / {{ proxy_pass {mesh.gateway.url}; proxy_read_timeout 3s; }}"
    port = start_nginx(cluster, tmp_path, location)
    body = {"prompt": script([GO] * 3), "max_tokens": 3, "stream": True}

    url = f"http://127.0.0.1:{port}/v1/completions"
    with mesh.brake(after=1, seconds=STANDSTILL):
        stream = httpx2.stream("POST", url, json=body, **DIRECT)
        lines = cluster.enter_context(stream).iter_lines()
        events = (line for line in lines if line.startswith("data:"))
        assert '"go"' in next(events)
        time.sleep(3.5)  # with no event, for longer than nginx waits
        # The first came before the last was made.
        eventually(lambda: load_of(mesh.client, "running") == 1)
    assert list(events)[-1] == "data: [DONE]"


@pytest.mark.parametrize(
    ("fault", "code"), [("oom", "out_of_memory"), ("nan", "non_finite_logits")]
)
def test_a_server_fault_is_a_5xx_with_its_own_code(mesh, fault, code):
    with pytest.raises(openai.InternalServerError) as failure:
        mesh.openai.completions.create(model="stub", prompt=script(fault=fault))

    assert failure.value.code == code and failure.value.request_id
    assert mesh.openai.completions.create(model="stub", prompt="Hi").usage.completion_tokens == 16


def test_a_failure_after_the_headers_is_raised_by_the_client(cluster):
    worker = cluster.worker()
    client, texts = cluster.gateway("--replica-wait", 1).openai(), []
    messages = [{"role": "user", "content": script([GO] * 9, fault="hang", after=3)}]

    with pytest.raises(openai.APIError, match="no replica") as failure:
        for chunk in client.chat.completions.create(model="stub", messages=messages, stream=True):
            texts.append(chunk.choices[0].delta.content)
            if texts.count("go") == 3:
                worker.kill()

    assert texts == ["", "go", "go", "go"]
    assert failure.value.code == "worker_lost"


def test_a_deadline_is_504(mesh):
    body = {"prompt": script(seconds=0.05), "max_tokens": 4000, "timeout": 0.3}

    response = mesh.gateway.post("/v1/completions", body)

    assert (response.status_code, response.json()["error"]["code"]) == (504, "deadline_exceeded")
    eventually(lambda: idle(mesh.client))


@pytest.mark.slow
def test_past_every_replicas_queue_the_answer_is_429(cluster):
    cluster.workers(2, "--max-running", 1, "--max-waiting", 1, "--step-seconds", 0.05)
    gateway, client = cluster.gateway(), cluster.client()
    eventually(lambda: len(gateway.workers()) == 2)
    held = [client.complete("same " * 30, max_tokens=3000) for _ in range(4)]

    with ThreadPoolExecutor(5) as pool:
        refusals = list(
            pool.map(lambda _: gateway.post("/v1/completions", {"prompt": "Hi"}), range(15))
        )
    assert {(r.status_code, r.headers["retry-after"]) for r in refusals} == {(429, "1")}

    # Or the idle report could be one from before them.
    eventually(lambda: load_of(client, "running", "waiting", "paused") == len(held))
    for generation in held:
        generation.cancel()
    eventually(lambda: idle(client))
    assert gateway.post("/v1/completions", {"prompt": "Hi", "max_tokens": 1}).status_code == 200


@pytest.mark.slow
def test_health_follows_the_workers(cluster):
    gateway = cluster.gateway(healthy=False)
    assert [gateway.get(path).status_code for path in ("/livez", "/health")] == [200, 503]

    worker = cluster.worker()
    eventually(lambda: gateway.get("/health").status_code == 200)
    (listed,) = gateway.workers()
    expected = {"address": worker.address, "models": ["stub"], "state": "ready", "running": 0}
    assert listed.items() >= expected.items()

    worker.kill()
    eventually(lambda: not gateway.workers())
    assert gateway.get("/health").status_code == 503
    assert gateway.post("/v1/completions", {"model": "stub", "prompt": "Hi"}).status_code == 503
