"""The store in the compose file and the chart. deploy/checks runs them."""

import asyncio
import json
from base64 import b64decode

import pytest

from harness.cluster import Cluster, eventually, free_port
from tests.support.deployments import chart_objects, compose_services, pod_of, variables_of
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.store import client as store_client
from tokenloom_service.process import ServiceError
from tokenloom_store.settings import StoreSettings

URL = "postgresql://me:pass%40word@db/tokenloom"


def chart_with(*options, **store):
    return chart_objects("--set-json", f"store={json.dumps(store)}", *options)


@pytest.fixture(scope="module")
def stored():
    return chart_with(databaseUrl=f"{URL}\n", retention="12h")


def test_compose_keeps_the_database_to_the_store_and_its_token_from_the_workers():
    services = compose_services(TOKENLOOM_DATABASE=URL, TOKENLOOM_RETENTION="12h")

    def mounting(volume):
        return {n for n in services if volume in (m["source"] for m in services[n]["volumes"])}

    assert [name for name in services if URL in str(services[name])] == ["store"]
    assert services["store"]["environment"]["TOKENLOOM_RETENTION"] == "12h"
    assert mounting("data") == {"store"} and mounting("store-token") == {"store", "gateway"}
    assert services["gateway"]["depends_on"]["store"]["condition"] == "service_started"


def test_a_store_and_a_gateway_agree_on_a_token_file(tmp_path):
    store, gateway = (
        kind(store_token_file=tmp_path / "token", mesh_token="mesh")
        for kind in (StoreSettings, GatewaySettings)
    )

    assert store.authenticator().tokens == [gateway.store_token] != ["mesh"]
    with pytest.raises(ServiceError, match="give --store-token or --store-token-file, not both"):
        StoreSettings(store_token="a", store_token_file=tmp_path / "token")


@pytest.mark.slow
def test_a_gateway_follows_whether_its_store_has_a_database(tmp_path, monkeypatch):
    monkeypatch.setattr(store_client, "_PROBE_SECONDS", 0.05)
    port = free_port()

    async def follow(cluster):
        client = store_client.StoreClient(GatewaySettings(store=f"127.0.0.1:{port}"))
        probing = asyncio.create_task(client.keep_probing())
        for database, exists in (("none", False), (tmp_path / "store.sqlite", True)):
            store = cluster.store(database, port=port)
            await asyncio.to_thread(eventually, lambda exists=exists: client.exists == exists)
            store.kill()
        probing.cancel()

    with Cluster() as cluster:
        cluster.registries.append(f"127.0.0.1:{free_port()}")  # nothing is generated
        asyncio.run(follow(cluster))


def test_the_chart_stores_nothing_by_default_or_with_an_older_releases_values():
    objects = chart_objects("--set", "store=null")

    assert objects.keys() == chart_objects().keys()
    assert "store" not in str({k: v for k, v in objects.items() if k[0] != "Secret"}).lower()
    assert set(objects["Secret", "t-secrets"]["data"]) == {"mesh-token", "api-keys"}


def test_the_url_is_only_in_the_secret_and_only_the_store_reads_it(stored):
    variables = variables_of(stored["Deployment", "t-store"])

    source = variables["TOKENLOOM_DATABASE"]["secretKeyRef"]
    assert b64decode(stored["Secret", source["name"]]["data"][source["key"]]).decode() == URL
    assert "postgresql" not in str(stored) and variables["TOKENLOOM_RETENTION"] == "12h"
    assert [name for (_, name), one in stored.items() if "database-url" in str(one)] == [
        "t-secrets",
        "t-store",
    ]


def test_only_gateways_may_call_the_store_which_may_call_the_mesh(stored):
    deployments = {name: one for (kind, name), one in stored.items() if kind == "Deployment"}

    def admitted(port):
        policies = [one["spec"] for (kind, _), one in stored.items() if kind == "NetworkPolicy"]
        (rule,) = (r for p in policies for r in p["ingress"] if {"port": port} in r["ports"])
        (peer,) = rule["from"]
        return {
            name
            for name, one in deployments.items()
            if peer["podSelector"]["matchLabels"].items() <= one["metadata"]["labels"].items()
        }

    with_token = {n for n, one in deployments.items() if "store-token" in str(one)}
    assert with_token == {"t-gateway", "t-store"}
    assert variables_of(deployments["t-gateway"])["TOKENLOOM_STORE"] == "t-store:21003"
    assert admitted(21003) == {"t-gateway"} and "t-store" in admitted(21001) & admitted(21002)


def test_a_lost_database_restarts_no_store(stored):
    (container,) = pod_of(stored["Deployment", "t-store"])["containers"]

    assert "grpc" in container["readinessProbe"] and "grpc" not in container["livenessProbe"]


def test_an_operators_secret_can_hold_the_url():
    objects = chart_with(existingSecret="pg-app", existingSecretKey="uri", replicas=None, env=None)

    store = objects["Deployment", "t-store"]
    reference = {"secretKeyRef": {"name": "pg-app", "key": "uri"}}
    assert variables_of(store)["TOKENLOOM_DATABASE"] == reference
    assert store["spec"]["replicas"] == 2
