"""What a connection can cost before, and without, a whole request."""

import json
import resource
import select
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
import trustme

from harness.cluster import Cluster, eventually, idle, load_of
from harness.loads.raw_http import KIB, MIB, PeakMemory, connect, head, is_closed, reply
from harness.stub_worker import script

KEY = "Authorization: Bearer k"
AUTH = {"authorization": "Bearer k"}
CHUNKED = "Transfer-Encoding: chunked"
HI = {"prompt": "Hi", "max_tokens": 1}

IMPATIENT = """
from tokenloom_gateway.limits import uploads
uploads.protocol.SILENCE_SECONDS, uploads.CROWDED_SECONDS = 1, 0.2
"""


def with_files(soft, hard):
    return f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))"


def post(body, *headers, path="/v1/completions"):
    payload = json.dumps(body).encode()
    return head("POST", path, KEY, f"Content-Length: {len(payload)}", *headers) + payload


@pytest.fixture
def cluster(mesh):
    with Cluster() as cluster:
        cluster.registries = [mesh.registry]
        yield cluster


@pytest.fixture(scope="module")
def gateway(mesh):
    with Cluster() as cluster:
        cluster.registries = [mesh.registry]
        gateway = cluster.gateway("--api-keys", "k")
        yield gateway
        assert "Traceback" not in gateway.log


@pytest.fixture
def sockets():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with ExitStack() as stack:
        yield lambda port, data=b"": stack.enter_context(connect(port, data))


OVERSIZED = {
    "url": (lambda: head(path="/" + "a" * 20 * MIB), "65535 bytes"),
    "small headers": (lambda: head()[:-2] + b"a: b\r\n" * (3 * MIB), "1000 headers"),
    "endless header": (lambda: head(end=b"a: " + b"b" * 20 * MIB), "131072 bytes"),
    "blank lines": (lambda: b"\r\n" * 70 * KIB, "131072 bytes"),
    "trailers": (
        lambda: head("POST", "/v1/completions", KEY, CHUNKED) + b"0\r\n" + b"a: b\r\n" * MIB,
        "trailers",
    ),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_head_is_431(gateway, sockets, name):
    request, words = OVERSIZED[name]
    memory = PeakMemory(gateway)

    status, body = reply(connection := sockets(gateway.port, request()))

    assert (status, body["error"]["code"]) == (431, "headers_too_large")
    assert words in body["error"]["message"]
    assert is_closed(connection) and memory.added_mb < 10


def test_a_head_at_the_limits_is_served_and_one_byte_more_is_not(gateway, sockets):
    def status(size):
        start = head("GET", "/livez", *["a: b"] * 998, end=b"Cookie: ")
        return reply(sockets(gateway.port, start.ljust(size - 4, b"c") + b"\r\n\r\n"))[0]

    assert [status(128 * KIB), status(128 * KIB + 1)] == [200, 431]


def test_a_431_is_in_the_routes_dialect(gateway, sockets):
    def refusal(path):
        return reply(sockets(gateway.port, head("POST", path, "a: " + "b" * MIB)))[1]

    assert refusal("/v1/messages?beta=true")["error"]["type"] == "invalid_request_error"
    assert refusal("/v1/messages")["type"] == "error"
    assert refusal("/models/stub/generate")["error_type"] == "headers_too_large"


def test_pipelined_requests_are_answered_in_order_up_to_an_oversized_one(gateway, sockets):
    requests = (post(HI) + head()) * 5 + post(HI) + head("GET", "/", *["a: b"] * 1001)
    connection = sockets(gateway.port, requests)

    replies = [reply(connection) for _ in range(12)]

    assert [status for status, _ in replies] == [200] * 11 + [431]
    assert ["choices" in body for _, body in replies[:10]] == [True, False] * 5


def test_pipelined_requests_that_are_never_read_do_not_pile_up(gateway, sockets):
    memory, connection = PeakMemory(gateway), sockets(gateway.port)
    connection.settimeout(1)

    with pytest.raises(TimeoutError):
        connection.sendall(head(path="/ui") * MIB)

    assert memory.added_mb < 10


def test_a_disconnect_cancels_a_request_that_has_another_behind_it(mesh, gateway):
    slow = {"prompt": script(seconds=0.02), "max_tokens": 4000, "stream": True}
    with connect(gateway.port, post(slow) + head()):
        eventually(lambda: load_of(mesh.client, "running") == 1)

    eventually(lambda: idle(mesh.client))


@pytest.mark.parametrize(
    ("request_line", "status"),
    [
        (("GET", "/health"), 200),
        (("POST", "/v1/completions"), 401),
        (("POST", "/nowhere", KEY), 404),
    ],
)
def test_a_body_that_nothing_asked_for_is_not_kept(gateway, sockets, request_line, status):
    memory = PeakMemory(gateway)
    unfinished = head(*request_line, f"Content-Length: {8 * MIB}") + bytes(8 * MIB - 1)

    connections = [sockets(gateway.port, unfinished) for _ in range(8)]

    assert {reply(connection)[0] for connection in connections} == {status}
    assert memory.added_mb < 20
    connections[0].sendall(b"\0" + head())
    assert reply(connections[0])[0] == 200


def test_unfinished_uploads_neither_fill_memory_nor_lock_others_out(gateway, sockets):
    memory = PeakMemory(gateway)
    unfinished = post(HI | {"user": "x" * 7 * MIB})[:-1]

    with ThreadPoolExecutor(16) as pool:
        sending = [pool.submit(sockets, gateway.port, unfinished) for _ in range(16)]
        eventually(lambda: sum(upload.done() for upload in sending) >= 8)
        for size in (0, 300 * KIB, MIB, 7 * MIB):
            body = HI | {"user": "x" * size}
            assert gateway.post("/v1/completions", body, headers=AUTH).status_code == 200

    refused, _, _ = select.select([upload.result() for upload in sending], [], [], 60)
    status, body = reply(refused[0])
    assert (status, body["error"]["code"]) == (408, "request_timeout")
    assert memory.added_mb < 130


@pytest.mark.parametrize(
    "setup", [pytest.param(IMPATIENT, id="1 s"), pytest.param(None, marks=pytest.mark.slow)]
)
def test_silent_and_slow_requests_are_408_but_a_slow_upload_is_served(cluster, sockets, setup):
    gateway, seconds = cluster.gateway(setup=setup), 1 if setup else 30
    second = sockets(gateway.port, head() + b"GET /li")
    assert reply(second)[0] == 200
    stalled = [b"", b"GET /hea", post(HI)[:-1]]
    late = [second, *(sockets(gateway.port, data) for data in stalled)]
    late += (trickled := [sockets(gateway.port, head(end=b"a: "))])
    upload = post(HI | {"user": "x" * 4000 * seconds})
    slow, step = sockets(gateway.port), len(upload) // 15 + 1

    for start in range(0, len(upload), step):
        slow.sendall(upload[start : start + step])
        with suppress(OSError):
            trickled[0].sendall(b"b")
        time.sleep(seconds / 10)

    assert reply(slow)[0] == 200
    for connection in late:
        status, body = reply(connection)
        assert (status, body["error"]["code"]) == (408, "request_timeout")
        assert f"{seconds} s" in body["error"]["message"]


def test_over_tls_a_stalled_handshake_is_closed_and_a_large_head_is_431(cluster, sockets, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "gateway.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context := ssl.create_default_context())
    gateway = cluster.gateway("--tls-cert", pem, "--tls-key", pem, setup=IMPATIENT, healthy=False)

    stalled = [sockets(gateway.port), sockets(gateway.port, b"\x16\x03\x01")]
    with context.wrap_socket(connect(gateway.port), server_hostname="localhost") as secure:
        secure.sendall(head() + head(end=b"a: " + b"b" * 5 * MIB))
        assert [reply(secure)[0], reply(secure)[0]] == [200, 431]

    assert all(map(is_closed, stalled))
    assert "Traceback" not in gateway.log


def test_idle_connections_without_a_key_give_way_to_callers(cluster, sockets):
    gateway = cluster.gateway("--api-keys", "k", setup=with_files(128, 256))
    assert psutil.Process(gateway.process.pid).rlimit(resource.RLIMIT_NOFILE) == (256, 256)

    for _ in range(200):
        sockets(gateway.grpc_address.split(":")[1])
    crowd = [sockets(gateway.port, data) for data in (b"", b"GET /", head()) * 100]

    assert gateway.post("/v1/completions", HI, headers=AUTH).status_code == 200
    assert is_closed(crowd[0])
    assert gateway.log.count("so idle connections are dropped. The limit is 256") == 1


def test_unfinished_heads_share_one_budget(gateway, sockets):
    memory = PeakMemory(gateway)

    crowd = [sockets(gateway.port, head(end=b"a: " + b"b" * 120 * KIB)) for _ in range(1200)]

    crowd[0].settimeout(10)  # well before its own time is up
    assert is_closed(crowd[0]) and gateway.get("/livez").status_code == 200
    assert memory.added_mb < 110


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_grpc_port_closes_silent_connections(cluster, sockets, processes):
    gateway = cluster.gateway("--processes", processes)
    port = gateway.grpc_address.split(":")[1]

    silent = [sockets(port), sockets(port, b"PRI * HT")]

    assert all(map(is_closed, silent))
    assert cluster.client(gateway.grpc_address).complete("Hi", max_tokens=1).result().token_ids
