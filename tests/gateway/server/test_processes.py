"""`--processes`: several gateway processes behind one pair of ports."""

import re
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx2
import psutil
import pytest
import trustme

from harness.cluster import Cluster, alive, eventually, run
from harness.models.vocabulary import ID
from harness.stub_worker import script
from tokenloom import TLS, Client, TokenloomError

SHORT = {"prompt": "Hi", "max_tokens": 3}
SLOW = {"prompt": script([ID["go"]] * 40, seconds=0.03), "max_tokens": 40}


def start(cluster, mesh, *flags):
    cluster.registries = [mesh.registry]
    gateway = cluster.gateway("--processes", 2, *flags, healthy=False)
    gateway.logged("gateway: ready")
    return gateway


def members(gateway):
    return [child for child in psutil.Process(gateway.process.pid).children() if alive(child)]


@contextmanager
def only(member, gateway):
    """New connections go to that process, since the others are paused."""
    others = [other for other in members(gateway) if other != member]
    for other in others:
        other.suspend()
        eventually(lambda other=other: other.status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        for other in others:
            other.resume()


def each_serves_both_ports(gateway):
    assert len(members(gateway)) == 2
    for member in members(gateway):
        with only(member, gateway), Client(gateway.grpc_address) as client:
            assert gateway.post("/v1/completions", SHORT).json()["usage"]["completion_tokens"] == 3
            assert len(client.complete(**SHORT).result().token_ids) == 3


@pytest.fixture(scope="module")
def gateway(mesh):
    with Cluster() as cluster:
        yield start(cluster, mesh)


def test_each_process_serves_both_ports(gateway):
    each_serves_both_ports(gateway)


def test_another_server_gets_neither_port(gateway):
    grpc_port = gateway.grpc_address.rpartition(":")[2]

    for http_port, rpc_port in ((gateway.port, 0), (0, grpc_port)):
        second = run("gateway", "--processes", 2, "--port", http_port, "--grpc-port", rpc_port)
        assert second.returncode == 1 and "port in use" in second.stderr
    with pytest.raises(RuntimeError, match="Failed to bind"):  # it asks to share, by default
        grpc.server(ThreadPoolExecutor(1)).add_insecure_port(gateway.grpc_address)


def test_a_process_that_dies_is_named_and_replaced_while_the_other_serves(gateway):
    victim = members(gateway)[0]
    victim.kill()
    eventually(lambda: not alive(victim))

    assert gateway.post("/v1/completions", SHORT).status_code == 200
    name = gateway.logged(r"restarting (gateway process \d): it was killed \(SIGKILL\)")[1]
    eventually(lambda: gateway.log.count(f"{name}: ready") == 2)
    each_serves_both_ports(gateway)


def test_sigterm_lets_the_streams_of_every_process_finish(cluster, mesh):
    gateway, answers, generations = start(cluster, mesh), [], []
    processes = members(gateway)
    with mesh.brake(after=8):
        for member in processes:
            with only(member, gateway):
                answers.append(cluster.enter_context(gateway.stream("/v1/completions", SLOW)))
                client = cluster.client(gateway.grpc_address, replica_wait=0)
                generations.append(client.complete(**SLOW))

        gateway.signal(signal.SIGTERM)

        eventually(lambda: gateway.get("/health").json() == {"status": "draining"})
    for answer in answers:
        events = answer.read().decode()
        assert events.count('"go"') == 40 and events.endswith("data: [DONE]\n\n")
    assert [generation.result().text for generation in generations] == ["go" * 40] * 2
    assert gateway.wait() == 0
    assert not any(map(alive, processes))
    assert not re.search("Traceback|restarting", gateway.log)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=repr)
def test_no_process_outlives_the_parent_even_with_a_stream_open(cluster, mesh, number):
    gateway = start(cluster, mesh, "--grace-period", 300)
    processes, endless = members(gateway), {"prompt": script(seconds=0.03), "max_tokens": 4000}

    with gateway.stream("/v1/completions", endless):
        gateway.signal(number)
        eventually(lambda: not any(map(alive, processes)))

    assert gateway.wait() == (0 if number == signal.SIGINT else -number)


def test_tls_and_keys_guard_both_ports(cluster, mesh, tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    gateway = start(cluster, mesh, "--tls-cert", pem, "--tls-key", pem, "--api-keys", "key")
    url, verify = f"https://{gateway.address}/v1/completions", ssl.create_default_context(cafile=ca)

    with httpx2.Client(verify=verify, trust_env=False) as http:
        assert http.post(url, json=SHORT).status_code == 401
        streamed = http.post(url, json=SHORT | {"stream": True}, headers={"x-api-key": "key"})
        assert streamed.text.endswith("data: [DONE]\n\n")
    client = cluster.client(gateway.grpc_address, token="key", tls=TLS(ca=ca))
    assert len(client.complete(**SHORT).result().token_ids) == 3
    with pytest.raises(TokenloomError, match="API key is missing"):
        cluster.client(gateway.grpc_address, tls=TLS(ca=ca)).complete(**SHORT)


def test_a_process_that_cannot_start_ends_the_gateway_with_the_cause(tmp_path):
    files = ["--tls-cert", tmp_path / "missing.pem", "--tls-key", tmp_path / "missing.pem"]

    done = run("gateway", "--processes", 2, "--port", 0, "--grpc-port", 0, *files)

    assert done.returncode == 1
    assert re.fullmatch(
        r"error: gateway process \d could not start: .*missing.pem.*\n", done.stderr
    )
