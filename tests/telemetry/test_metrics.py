"""What the services count, and the dashboard's queries on a real Prometheus."""

import json
import math
import re
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import psutil
import pytest

from harness.cluster import DIRECT, ROOT, TOKENLOOM, Cluster, Gateway, eventually, free_port, run
from harness.models.vocabulary import ID
from harness.stub_worker import script
from tests.gateway.server.test_processes import members, only
from tests.support.programs import require
from tests.support.telemetry import Scrape, metrics_address
from tokenloom import TokenloomError

KEY = {"authorization": "Bearer key"}
SHORT = {"prompt": "Hi", "max_tokens": 3}
SLOW = {"prompt": script([ID["go"]] * 30, seconds=0.02), "max_tokens": 30}
DASHBOARD = (ROOT / "deploy/grafana/dashboards/tokenloom.json").read_text()


@pytest.fixture(scope="module")
def watched():
    with Cluster("--metrics-port", 0) as cluster:
        registry = cluster.registry()
        worker = cluster.worker("--max-running", 1, "--max-waiting", 1)
        gateway = cluster.gateway("--api-keys", "key")
        client = cluster.client(gateway.grpc_address, token="key")
        yield SimpleNamespace(registry=registry, worker=worker, gateway=gateway, client=client)


def growth(service):
    before = Scrape(service)
    return lambda name, **labels: Scrape(service)(name, **labels) - before(name, **labels)


def test_counts_equal_what_callers_got_over_http_and_grpc(watched):
    gateway, worker = growth(watched.gateway), growth(watched.worker)
    body = {"prompt": "The same long prompt. " * 5, "max_tokens": 7}

    first = watched.gateway.post("/v1/completions", body, headers=KEY).json()["usage"]
    second = watched.client.complete(**body).result().usage

    assert gateway("generated_tokens_total", model="stub") == 14
    assert gateway("prompt_tokens_total") == 2 * first["prompt_tokens"]
    assert gateway("time_to_first_token_seconds_count") == 2
    assert (
        gateway("token_gap_seconds_count") == gateway("token_gap_seconds_bucket", le="30.0") == 12
    )
    assert gateway("token_gap_seconds_sum") > 0
    assert gateway("generations_total", outcome="length") == 2
    assert gateway("http_requests_total", route="/v1/completions", status="200") == 1
    eventually(lambda: worker("worker_generated_tokens_total") == 14)
    assert worker("queue_seconds_count") == worker("prefill_seconds_count") == 2
    assert worker("cache_lookup_tokens_total") == 2 * first["prompt_tokens"]
    assert worker("cache_hit_tokens_total") == second.cached_tokens > 0
    eventually(lambda: Scrape(watched.registry)("workers", model="stub", state="ready") == 1)


def test_a_full_queue_shows_and_a_client_that_leaves_frees_its_place(watched):
    gateway, worker = growth(watched.gateway), growth(watched.worker)
    endless = {"prompt": script(seconds=0.02), "max_tokens": 4000}

    with (
        watched.gateway.stream("/v1/completions", endless, headers=KEY),
        watched.gateway.stream("/v1/completions", endless, headers=KEY),
    ):
        assert watched.gateway.post("/v1/completions", SHORT, headers=KEY).status_code == 429
        with pytest.raises(TokenloomError, match="overloaded"):
            watched.client.complete(**SHORT)
        eventually(lambda: Scrape(watched.worker)("waiting_generations", model="stub") == 1)
        eventually(lambda: Scrape(watched.worker)("cache_used_tokens"))
        eventually(lambda: gateway("generated_tokens_total"))  # before any generation has ended
        assert worker("queue_seconds_count") == 1

    assert gateway("refusals_total", reason="overloaded") == 2
    assert worker("worker_refusals_total", reason="overloaded") == 2
    eventually(lambda: gateway("generations_total", outcome="cancelled") == 2)
    for gauge in ("waiting_generations", "running_generations", "cache_used_tokens"):
        eventually(lambda gauge=gauge: Scrape(watched.worker)(gauge) == 0)


def test_nothing_that_a_caller_chooses_becomes_a_label(watched):
    gateway = watched.gateway
    counted = growth(gateway)

    for headers in (KEY, {}):
        gateway.post("/v1/completions", SHORT | {"model": "chosen"}, headers=headers)
        gateway.post("/v1/completions", SHORT | {"chosen": 1}, headers=headers)
        gateway.post("/models/chosen/generate", {"inputs": "Hi"}, headers=headers)
        gateway.get("/v1/models/chosen", headers=headers)
        gateway.get("/chosen", headers=headers)
        httpx2.request("PURGE", f"{gateway.url}/health", headers=headers, **DIRECT)
    with pytest.raises(TokenloomError):
        watched.client.embed("Hi", model="chosen")

    assert not re.search("chosen|PURGE", Scrape(gateway).text + Scrape(watched.worker).text)
    assert counted("refusals_total", reason="invalid_api_key") == 6
    assert counted("refusals_total", reason="route_not_found") == 1
    assert counted("http_requests_total", method="other", status="405") == 1


def test_the_gateways_own_route_needs_a_key(watched):
    assert watched.gateway.get("/metrics").status_code == 401
    assert "tokenloom_generated_tokens_total" in watched.gateway.get("/metrics", headers=KEY).text


def test_a_port_that_is_taken_is_named(watched):
    port = metrics_address(watched.registry).rpartition(":")[2]

    done = run("registry", "--port", 0, "--metrics-port", port)

    assert done.returncode == 1 and done.stderr.startswith("error: --metrics-port: cannot listen")


def test_gateway_processes_add_up_and_a_dead_ones_counts_stay(cluster, mesh, tmp_path):
    cluster.registries, cluster.env = [mesh.registry], {"TMPDIR": str(tmp_path)}
    gateway = cluster.gateway("--processes", 2, "--metrics-port", 0)
    gateway.logged("gateway: ready")
    for member in members(gateway):
        with only(member, gateway):
            assert gateway.post("/v1/completions", SHORT).status_code == 200

    members(gateway)[0].kill()

    assert Scrape(gateway)("generated_tokens_total") == 6
    assert Scrape(gateway)("token_gap_seconds_count") == 4
    assert 'generated_tokens_total{model="test/stub"} 6.0' in gateway.get("/metrics").text
    gateway.process.terminate()
    assert gateway.wait() == 0 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_serve_has_one_port_for_all_its_children(cluster, tiny_checkpoint, tmp_path):
    flags = ["--port", 0, "--grpc-port", 0, "--prometheus-port", free_port(), "--json-output"]
    command = [*TOKENLOOM, "serve", tiny_checkpoint, *flags]
    server = cluster.start(command, Gateway, env={"TMPDIR": str(tmp_path)})
    url = server.logged(r"tokenloom is ready at (\S+)")[1]

    httpx2.post(f"{url}/completions", json=SHORT, **DIRECT).raise_for_status()

    assert Scrape(server)("generated_tokens_total") == 3
    eventually(lambda: Scrape(server)("worker_generated_tokens_total") == 3)
    eventually(lambda: Scrape(server)("workers", state="ready") == 1)
    services = set(re.findall(r'"service": "(\w+)"', server.log))
    assert services == {"registry", "worker", "store", "gateway"}
    next(c for c in psutil.Process(server.process.pid).children() if "worker" in c.cmdline()).kill()
    eventually(lambda: Scrape(server)("cache_capacity_tokens") == 0)
    assert Scrape(server)("worker_generated_tokens_total") == 3


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("tokenloom, tokenloom_cli.main", "prometheus|opentelemetry"),
        ("tokenloom_gateway.server.process, tokenloom_worker.server", "opentelemetry.sdk"),
    ],
)
def test_only_what_is_used_is_imported(modules, unwanted):
    command = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]

    assert not re.search(unwanted, subprocess.check_output(command, text=True))


@pytest.mark.slow
def test_every_query_of_the_dashboard_has_an_answer(tmp_path):
    prometheus, address = require("prometheus"), f"127.0.0.1:{free_port()}"

    def ask(query):
        query = query.replace("$model", ".*").replace("$__rate_interval", "5m")
        try:
            url = f"http://{address}/api/v1/query"
            reply = httpx2.get(url, params={"query": query}, **DIRECT)
        except httpx2.ConnectError:
            return []
        assert reply.status_code in (200, 503), reply.text
        results = reply.json()["data"]["result"] if reply.status_code == 200 else []
        return [result for result in results if math.isfinite(float(result["value"][1]))]

    with Cluster("--metrics-port", 0) as cluster:
        (keys := tmp_path / "keys.yaml").write_text("keys: [{name: team, key: key}]")
        registry, workers = cluster.registry(), cluster.workers(2)
        gateway = cluster.gateway("--keys-file", keys)
        targets = [metrics_address(service) for service in (registry, gateway, *workers)]
        config = {
            "global": {"scrape_interval": "200ms"},
            "scrape_configs": [{"job_name": "mesh", "static_configs": [{"targets": targets}]}],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        cluster.start([prometheus, f"--web.listen-address={address}"], cwd=tmp_path)

        def traffic():
            for body in (SLOW, SLOW, SHORT | {"top_p": 9}):
                gateway.post("/v1/completions", body, headers=KEY)

        traffic()
        eventually(lambda: len(ask("up == 1")) == len(targets))
        with cluster.brake(after=3):
            reply = cluster.enter_context(gateway.stream("/v1/completions", SLOW, headers=KEY))
            next(lines := reply.iter_lines())
            next(w for w in workers if w.address == reply.headers["x-tokenloom-worker"]).kill()
        assert "data: [DONE]" in list(lines)
        traffic()

        dashboard = json.loads(DASHBOARD)
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            at_rest = re.search(r"_generations\{|cache_used|in_flight", target["expr"])
            query = target["expr"] if at_rest else f"({target['expr']}) > 0"
            labels = eventually(lambda query=query: ask(query))[0]["metric"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels.keys()
        variable = re.search(r"label_values\((\w+), model\)", DASHBOARD)[1]
        # A scrape that times out hides its series until the next one.
        assert eventually(lambda: ask(variable))[0]["metric"]["model"] == "stub"
        lost = eventually(lambda: ask('tokenloom_failovers_total{cause="lost"}'))
        assert [result["value"][1] for result in lost] == ["1"]
