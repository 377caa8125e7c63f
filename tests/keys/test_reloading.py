"""The keys file at start, and as it changes under a running gateway."""

from contextlib import ExitStack

import grpc
import pytest

from harness.cluster import TOKENLOOM, Gateway, eventually, free_port, run
from harness.loads.streams import channel_to, spec, tokens_of
from tests.keys.teams import KeyedStream, as_yaml, bearer, complete, secret
from tests.support.telemetry import Scrape
from tokenloom import TokenloomError
from tokenloom.v1.registry_pb2 import WatchRequest
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub


def gateway_on(site, cluster, path, *flags):
    cluster.registries = site.registries
    return cluster.gateway("--keys-file", path, "--default-model", "big", *flags)


def let_in(gateway, *names):
    return [n for n in names if gateway.get("/v1/models", headers=bearer(n)).status_code == 200]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("", "is blank"), ("missing.yaml", "No such file"), ("broken.yaml", "line 2: ")],
)
def test_an_unusable_file_stops_the_start(tmp_path, path, cause):
    (tmp_path / "broken.yaml").write_text("keys:\n\t- name: a")
    flags = ("--port", 0, "--grpc-port", 0, "--registry", f"127.0.0.1:{free_port()}")
    ended = run("gateway", *flags, "--keys-file", path, cwd=tmp_path)

    assert ended.returncode == 1
    assert cause in ended.stderr and "Traceback" not in ended.stderr


def test_a_bad_state_keeps_the_last_good_keys_and_is_logged_once(site, cluster, tmp_path):
    def mount(version, text):
        """As the kubelet updates a Secret."""
        (tmp_path / version).mkdir()
        if text is not None:
            (tmp_path / version / "keys.yaml").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    mount("1", as_yaml(red={}))
    (tmp_path / "keys.yaml").symlink_to("..data/keys.yaml")
    gateway = gateway_on(site, cluster, tmp_path / "keys.yaml")
    states = {"line 4: unknown": as_yaml(blue={"modles": "a"}), "is empty": "", "No such": None}
    for cause, text in states.items():
        mount(cause, text)
        gateway.logged(f"keeping the last good keys: .*{cause}")
        assert let_in(gateway, "red", "blue", "nobody") == ["red"]
    mount("2", "keys: []")
    gateway.logged("reloaded")

    assert let_in(gateway, "red", "blue") == []
    assert gateway.get("/v1/models").status_code == 401
    assert gateway.log.count("keeping the last good") == 3
    assert secret("red") not in gateway.log and secret("blue") not in gateway.log


def test_a_change_reaches_open_streams_and_cuts_none(site, cluster, keys_file):
    gateway = gateway_on(site, cluster, keys_file.write(red={}, blue={}))
    client = cluster.client(gateway.grpc_address, token=secret("red"))
    stream = cluster.enter_context(KeyedStream(gateway.grpc_address, "red"))
    registry = RegistryServiceStub(cluster.enter_context(channel_to(gateway.grpc_address)))
    watch = registry.Watch(WatchRequest(), metadata=[*bearer("red").items()])
    assert len(next(watch).workers) == 2
    begun = stream.hold(1, "big")
    unread = client.complete("Hi", model="big", max_tokens=400)  # longer than its window
    cluster.enter_context(brake := ExitStack()).enter_context(site.brake())
    body = {"prompt": "Hi", "max_tokens": 400}
    http = cluster.enter_context(gateway.stream("/v1/completions", body, headers=bearer("red")))

    keys_file.apply(gateway, red={"models": "small"}, blue={"max_concurrent": 3})
    assert eventually(lambda: len(next(watch).workers) == 1)
    assert stream.hold(2, "big")[-1].failed.reason == "model_not_found"
    assert complete(gateway, "blue").headers["x-ratelimit-limit-requests"] == "3"

    keys_file.apply(gateway, blue={})
    stream.start(3, spec())
    assert stream.next(3).failed.reason == "invalid_api_key"
    assert complete(gateway, "red").status_code == 401
    with pytest.raises(TokenloomError, match="API key"):
        client.complete("Hi", model="small")
    with pytest.raises(grpc.RpcError, match="has been removed"):
        list(watch)
    brake.close()
    assert '"finish_reason":"length"' in http.read().decode()
    assert len(tokens_of(begun + stream.release(1))) == 5
    assert len(unread.result().token_ids) == 400


@pytest.mark.slow
def test_every_process_follows_the_file_and_their_usage_adds_up(site, cluster, keys_file):
    flags = ("--processes", 2, "--metrics-port", 0)
    gateway = gateway_on(site, cluster, keys_file.write(red={}), *flags)

    keys_file.apply(gateway, processes=2, blue={})

    assert {tuple(let_in(gateway, "red", "blue")) for _ in range(10)} == {("blue",)}
    eventually(lambda: all(complete(gateway, "blue").status_code == 200 for _ in range(10)))
    total = lambda name, **labels: Scrape(gateway)(name, **labels)  # noqa: E731
    eventually(
        lambda: (
            total("key_generated_tokens_total", key_name="blue")
            == total("generated_tokens_total")
            >= 30
        )
    )


@pytest.mark.slow
def test_serve_takes_the_file_from_its_variable(cluster, keys_file, tiny_checkpoint):
    command = [*TOKENLOOM, "serve", tiny_checkpoint, "--port", 0, "--grpc-port", 0]
    serve = cluster.start(
        command, Gateway, env={"TOKENLOOM_KEYS_FILE": str(keys_file.write(red={}))}
    )
    serve.logged(r"Authorization: Bearer \$API_KEY")

    keys_file.apply(serve, blue={})

    assert [complete(serve, name).status_code for name in ("red", "blue")] == [401, 200]
