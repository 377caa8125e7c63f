"""The limits let through what ordinary HTTP clients do."""

import http.client
import json
import socket
import ssl
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import trustme

from harness.cluster import Cluster
from harness.loads.raw_http import KIB, MIB, connect, head, is_closed, reply
from harness.stub_worker import script

PATH = "/v1/completions"
KEY = "Authorization: Bearer a"
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
IMPATIENT = "from tokenloom_gateway.limits import protocol; protocol.SILENCE_SECONDS = 1"


def payload(size=0, **fields):
    return json.dumps({"prompt": script("Hi"), "user": "x" * size} | fields).encode()


def post_head(body, *headers, path=PATH):
    return head("POST", path, KEY, f"Content-Length: {len(body)}", *headers)


def text_of(connection):
    status, body = reply(connection)
    assert status == 200, body
    return body["choices"][0]["text"]


@pytest.fixture(scope="module")
def cluster(mesh):
    with Cluster() as cluster:
        cluster.registries = [mesh.registry]
        yield cluster


@pytest.fixture(scope="module")
def gateway(cluster):
    gateway = cluster.gateway("--api-keys", "a,b", "--sse-ping-interval", 0.02)
    yield gateway
    assert "Traceback" not in gateway.log


def test_a_client_that_expects_100_continue_gets_it_unless_it_is_refused(gateway):
    body, expect = payload(MIB), "Expect: 100-continue"
    with connect(gateway.port, post_head(body, expect)) as connection:
        assert connection.recv(KIB) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert text_of(connection) == "Hi"
        connection.sendall(post_head(bytes(9 * MIB), expect))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_chunked_uploads_and_a_head_share_one_connection_and_free_their_lanes(gateway):
    body = payload(2 * MIB)  # it passes through every lane
    with closing(http.client.HTTPConnection(gateway.address, timeout=60)) as connection:
        for _ in range(17):  # more than the largest lane has places
            chunks = (body[i : i + 100 * KIB] for i in range(0, len(body), 100 * KIB))
            connection.request("POST", PATH, chunks, {"authorization": "Bearer a"})
            assert json.load(connection.getresponse())["choices"][0]["text"] == "Hi"
            connection.request("HEAD", "/health")
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, b"")


def test_clients_that_leave_in_an_upload_free_their_lane(gateway):
    body = payload(3 * MIB)
    for _ in range(17):
        connect(gateway.port, post_head(body) + body[: 20 * KIB]).close()

    with connect(gateway.port, post_head(body) + body) as connection:
        assert text_of(connection) == "Hi"


@pytest.mark.parametrize("held_back", [0, 1, 2, 3])
def test_a_post_that_offers_http2_is_served_as_http1(gateway, held_back):
    """Java's HttpClient makes that offer by default, and so does `curl --http2`."""
    body = payload()
    offer = post_head(body, *H2C)
    cut = len(offer) - held_back  # a packet may end inside the blank line
    with connect(gateway.port) as connection:
        for _ in range(2):
            connection.sendall(offer[:cut])
            time.sleep(0.02)
            connection.sendall(offer[cut:] + body)
            assert text_of(connection) == "Hi"


@pytest.mark.parametrize(("key", "size", "status"), [("wrong", 7 * MIB, 401), ("a", 20 * MIB, 413)])
def test_a_client_without_keep_alive_can_read_an_early_refusal(gateway, key, size, status):
    """urllib asks for the connection to be closed, and reads nothing until it has sent all."""
    request = urllib.request.Request(gateway.url + PATH, payload(size), {"x-api-key": key})

    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)

    assert refusal.value.status == status and refusal.value.headers["connection"] == "close"


def test_such_a_connection_still_ends_with_its_reply(gateway):
    unfinished = head("POST", PATH, "Content-Length: 2", "Connection: close") + b"{"
    with connect(gateway.port, unfinished) as connection:
        connection.settimeout(10)
        assert reply(connection)[0] == 401 and is_closed(connection)


def test_over_tls_a_large_body_is_served_or_its_refusal_read(cluster, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "gateway.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context := ssl.create_default_context())
    gateway = cluster.gateway("--tls-cert", pem, "--tls-key", pem, healthy=False)

    for size, status in ((7 * MIB, 200), (20 * MIB, 413)):
        body = payload(size)
        with context.wrap_socket(connect(gateway.port), server_hostname="localhost") as secure:
            secure.sendall(post_head(body, "Connection: close") + body)
            assert reply(secure)[0] == status and is_closed(secure)
    assert "Traceback" not in gateway.log


def test_one_keys_slow_uploads_do_not_hold_up_another_keys(gateway):
    body, step = payload(3 * MIB), 16 * KIB
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        slow = [stack.enter_context(connect(gateway.port, post_head(body))) for _ in range(8)]
        other, sent = None, 0
        while not (other and other.done()):  # fast enough for a crowded lane
            assert sent < 2 * MIB, "the other key is still waiting"
            for connection in slow:
                connection.sendall(body[sent : sent + step])
            sent += step
            time.sleep(0.1)
            other = other or pool.submit(
                gateway.post, PATH, content=body, headers={"x-api-key": "b"}
            )

        assert other.result().status_code == 200
        slow[0].sendall(body[sent:])
        assert text_of(slow[0]) == "Hi"


def test_a_stream_may_be_silent_for_longer_than_a_request_may(cluster):
    gateway = cluster.gateway("--sse-ping-interval", 0, setup=IMPATIENT)

    with gateway.stream(PATH, {"prompt": script("H", seconds=1.2), "max_tokens": 2}) as response:
        assert response.read().endswith(b"data: [DONE]\n\n")


def test_no_ping_lands_inside_an_event_when_the_reader_stalls(gateway):
    metadata = {str(index): "x" * 1000 for index in range(120)}
    body = json.dumps({"input": script("Hi"), "metadata": metadata, "stream": True}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", gateway.port))
        connection.sendall(post_head(body, path="/v1/responses") + body)
        response, text = http.client.HTTPResponse(connection), b""
        response.begin()
        while piece := response.read(32 * KIB):
            text += piece
            time.sleep(0.05)

    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith(b"data: ")]
    assert events[-1]["response"]["metadata"] == metadata
