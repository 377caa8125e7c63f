"""How the compose file and the chart hand a keys file to the gateway."""

import json
from base64 import b64decode

import pytest

from harness.cluster import ROOT
from tests.support.deployments import chart_objects, compose_services, pod_of, variables_of
from tokenloom_gateway.keys.file import parse
from tokenloom_gateway.keys.key import digest_of


def chart_with(**secrets):
    return chart_objects("--set-json", f"secrets={json.dumps(secrets)}")


def test_compose_without_a_keys_folder_starts_the_gateway_directly():
    gateway = compose_services()["gateway"]

    assert gateway["entrypoint"] == ["tokenloom"]
    assert not gateway["environment"]["TOKENLOOM_KEYS_FILE"]


@pytest.mark.parametrize("folder", ["team-keys", "./team-keys/", ROOT / "team-keys"], ids=range(3))
def test_compose_mounts_the_keys_folder_in_the_gateway_alone(tmp_path, folder):
    (tmp_path / ".env").write_text(f"KEYS_DIR={folder}\n")

    services = compose_services(tmp_path / ".env", "docker-compose.gpu.yml")

    mesh, _, keys = services["gateway"]["volumes"]
    assert mesh["target"] == "/mesh"
    assert keys["source"] == str(ROOT / "team-keys") and keys["read_only"]
    assert (
        services["gateway"]["environment"]["TOKENLOOM_KEYS_FILE"] == f"{keys['target']}/keys.yaml"
    )
    assert [name for name in services if "team-keys" in str(services[name])] == ["gateway"]


@pytest.mark.parametrize("secret", ["plain", "007", "null", "#a:'b\"", "1e3"])
def test_the_gateway_reads_the_file_that_the_chart_writes(secret):
    limits = {"max_concurrent": 4, "tokens_per_minute": 30_000_000, "min_priority": -5}
    objects = chart_with(keys=[{"name": "no", "key": secret, "models": ["a/b"], **limits}])

    keys = parse(b64decode(objects["Secret", "t-secrets"]["data"]["keys.yaml"]))

    key = keys[digest_of(secret)]
    assert (key.name, key.models) == ("no", ("a/b",))
    assert {name: getattr(key, name) for name in limits} == limits


def test_an_upgrade_that_reuses_values_without_the_keys_entries_mounts_nothing():
    objects = chart_objects("--set", "secrets.keys=null,secrets.existingKeysSecret=null")

    assert objects["Deployment", "t-gateway"] == chart_objects()["Deployment", "t-gateway"]


def test_a_change_of_keys_replaces_no_pod():
    before, after = (chart_with(keys=[{"name": "search", "key": key}]) for key in ("old", "new"))

    assert [name for name in before if before[name] != after[name]] == [("Secret", "t-secrets")]


@pytest.mark.parametrize(
    ("secrets", "source", "api_keys_from"),
    [
        ({"keys": [{"name": "a", "key": "k"}]}, "t-secrets", None),
        ({"keys": [{"name": "a", "key": "k"}], "apiKeys": ["b"]}, "t-secrets", "t-secrets"),
        ({"existingKeysSecret": "teams"}, "teams", None),
        ({"existingKeysSecret": "mine", "existingSecret": "mine"}, "mine", "mine"),
    ],
)
def test_the_file_is_mounted_so_that_updates_arrive(secrets, source, api_keys_from):
    gateway = chart_with(**secrets)["Deployment", "t-gateway"]

    pod = pod_of(gateway)
    (container,) = pod["containers"]
    volume = {"secretName": source, "items": [{"key": "keys.yaml", "path": "keys.yaml"}]}
    assert {"name": "keys", "secret": volume} in pod["volumes"]
    assert {"name": "keys", "mountPath": "/keys", "readOnly": True} in container["volumeMounts"]
    assert container["args"] == ["gateway", "--keys-file=/keys/keys.yaml"]
    reference = {"secretKeyRef": {"name": api_keys_from, "key": "api-keys", "optional": True}}
    assert variables_of(gateway).get("TOKENLOOM_API_KEYS") == (reference if api_keys_from else None)
