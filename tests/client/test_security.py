"""Tokens, keys and TLS."""

import socket
import ssl

import anthropic
import grpc
import httpx2
import openai
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness.cluster import DIRECT, STUB_WORKER, TOKENLOOM, Cluster, eventually, free_port
from harness.loads.streams import channel_to
from tokenloom import TLS, TokenloomError
from tokenloom.v1 import embed_pb2, generate_pb2, model_pb2, registry_pb2, worker_pb2
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub

TOKEN, KEY, ORIGIN = "mesh-secret-1", "key-secret-2", "https://app.example"
METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (embed_pb2, generate_pb2, model_pb2, registry_pb2, worker_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
] + ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]


@pytest.fixture(scope="module")
def closed():
    with Cluster("--mesh-token", f"{TOKEN}\n") as cluster:
        cluster.services = [cluster.registry(), cluster.worker()]
        cluster.door = cluster.gateway(
            "--api-keys", f"other, {KEY}", "--cors-origins", f"{ORIGIN}/"
        )
        yield cluster


def test_every_http_route_but_the_public_ones_needs_a_key(closed):
    paths = closed.door.get("/openapi.json").json()["paths"]
    open_paths = set()
    for path, methods in [
        *paths.items(),
        ("/no/such/route", ["get"]),
        ("/docs", ["get"]),
        ("/models/stub", ["get", "post"]),
    ]:
        for method in methods:
            for headers in (
                {},
                {"authorization": f"Bearer {TOKEN}"},
                {"authorization": KEY},
                {"x-api-key": TOKEN},
            ):
                url = closed.door.url + path
                if httpx2.request(method, url, headers=headers, **DIRECT).status_code != 401:
                    open_paths.add(f"{method} {path}")

    assert len(paths) >= 7
    assert open_paths == {f"get {path}" for path in ("/", "/health", "/ping", "/livez", "/docs")}


def test_anthropics_client_sends_its_key_in_its_own_way(closed):
    request = {"model": "stub", "messages": [{"role": "user", "content": "Hi"}]}

    assert closed.door.anthropic(KEY).messages.count_tokens(**request).input_tokens
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        closed.door.anthropic("wrong").messages.count_tokens(**request)
    assert refusal.value.body["type"] == "error"


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer wrong"),)])
def test_every_rpc_but_health_needs_its_secret(closed, metadata):
    for address in [*(service.address for service in closed.services), closed.door.grpc_address]:
        with channel_to(address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING
            for method in METHODS:
                with pytest.raises(grpc.RpcError) as refusal:
                    next(channel.stream_stream(method)(iter([b""]), metadata=metadata))
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_stranger_cannot_register_and_is_never_dialled(closed):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        channel_to(closed.addresses) as channel,
    ):
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        request = registry_pb2.LeaseRequest(worker={"id": "a", "address": address})
        with pytest.raises(grpc.RpcError, match="mesh token is missing"):
            next(RegistryServiceStub(channel).Lease(iter([request])))
        closed.worker("--mesh-token", "wrong", "--advertise", address).logged("token is wrong")

        assert len(closed.door.workers(headers={"authorization": f"Bearer {KEY}"})) == 1
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_right_secrets_work_and_are_not_logged(closed):
    prompt = "a private prompt"
    with pytest.raises(openai.AuthenticationError):
        closed.door.openai("wrong").models.list()
    with pytest.raises(TokenloomError, match="API key is wrong"):
        closed.client(closed.door.grpc_address, token=TOKEN).complete(prompt)

    assert closed.door.openai(KEY).completions.create(model="stub", prompt=prompt).choices
    for client in (closed.client(token=TOKEN), closed.client(closed.door.grpc_address, token=KEY)):
        assert client.complete(prompt, max_tokens=1).result().usage.prompt_tokens
        assert client.tokenize(prompt)
    logs = "".join(service.log for service in [*closed.services, closed.door])
    assert not [secret for secret in (TOKEN, KEY, prompt) if secret in logs]


def test_cors_lets_listed_origins_in(closed):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers["access-control-request-headers"] = "authorization"
        return httpx2.options(f"{closed.door.url}/v1/completions", headers=headers, **DIRECT)

    headers = {"origin": ORIGIN, "authorization": f"Bearer {KEY}"}
    response = closed.door.post("/v1/completions", {"prompt": "Hi"}, headers=headers)

    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert [preflight(o).status_code for o in (ORIGIN, "https://evil.example")] == [200, 400]


@pytest.mark.parametrize(
    "command", [[*TOKENLOOM, "registry"], STUB_WORKER], ids=["registry", "worker"]
)
def test_an_open_mesh_stays_on_loopback(cluster, command):
    service = cluster.start([*command, "--host", "0.0.0.0", "--port", 0])

    assert service.wait() == 1
    assert "--mesh-token" in service.log and "--insecure" in service.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-keys", " "], "blank"),
        (["--tls-cert", "missing.pem", "--tls-key", "missing.key"], "missing.pem"),
        (["--mesh-cert", "alone.pem"], "go together"),
    ],
)
def test_a_broken_guard_stops_the_gateway(cluster, flags, cause):
    cluster.registries = [f"127.0.0.1:{free_port()}"]
    gateway = cluster.gateway(*flags, healthy=False)

    assert gateway.wait() == 1
    assert cause in gateway.log and "Traceback" not in gateway.log


def issue(authority, folder, name):
    folder.mkdir()
    certificate = authority.issue_cert(name)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    return {kind: folder / f"{kind}.pem" for kind in ("ca", "cert", "key")}


@pytest.mark.slow
def test_mutual_tls_in_the_mesh_and_tls_at_the_gateway(tmp_path):
    inner = issue(trustme.CA(), tmp_path / "mesh", "mesh.test")
    outer = issue(trustme.CA(), tmp_path / "public", "127.0.0.1")
    flags = [word for kind, path in inner.items() for word in (f"--mesh-{kind}", path)]
    with Cluster(*flags, "--mesh-server-name", "mesh.test") as cluster:
        cluster.registry("--mesh-mutual-tls")
        cluster.workers(1, "--mesh-mutual-tls")
        public = ["--tls-cert", outer["cert"], "--tls-key", outer["key"]]
        gateway = cluster.gateway(*public, healthy=False)
        verify = ssl.create_default_context(cafile=outer["ca"])
        https = httpx2.Client(base_url=f"https://{gateway.address}", verify=verify, trust_env=False)
        cluster.enter_context(https)
        eventually(lambda: https.get("/health").status_code == 200)

        assert https.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200
        assert cluster.client(gateway.grpc_address, tls=TLS(ca=outer["ca"])).chat("Hi").accepted
        assert cluster.client(tls=TLS(**inner, server_name="mesh.test")).chat("Hi").accepted
        strangers = [
            cluster.client(),
            cluster.client(tls=TLS(ca=inner["ca"], server_name="mesh.test")),
            cluster.client(tls=TLS(**outer | {"ca": inner["ca"]}, server_name="mesh.test")),
            cluster.client(tls=TLS(**inner, server_name="other.test")),
        ]
        for client in strangers:
            with pytest.raises(TokenloomError, match="cannot reach") as refusal:
                client.workers()
            assert client not in strangers[:2] or "wants TLS" in str(refusal.value)
