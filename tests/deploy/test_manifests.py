"""What the compose file and the chart promise. deploy/checks runs them."""

import subprocess

import pytest

from harness.cluster import ROOT
from tests.support.deployments import (
    CHART,
    EXAMPLE_VALUES,
    assert_understood,
    chart_objects,
    compose_services,
    pod_of,
    variables_of,
)
from tests.support.programs import require


@pytest.fixture(scope="module")
def example():
    return chart_objects("-f", EXAMPLE_VALUES)


def test_compose_publishes_only_the_gateway_and_guards_the_mesh():
    services = compose_services()

    assert set(services) == {"registry", "worker", "store", "gateway"}
    assert [name for name, service in services.items() if "ports" in service] == ["gateway"]
    for service in services.values():
        assert "TOKENLOOM_INSECURE" not in service["environment"]
        assert service["environment"]["TOKENLOOM_MESH_TOKEN_FILE"]
        assert not service["environment"].get("TOKENLOOM_OTLP_ENDPOINT")


def test_the_example_env_changes_nothing():
    assert compose_services(ROOT / ".env.example") == compose_services()


def test_each_secret_reaches_only_the_service_that_needs_it(tmp_path):
    (tmp_path / ".env").write_text("HF_TOKEN=hub-secret\r\nAPI_KEYS='key$secret'\r\n")

    services = compose_services(tmp_path / ".env")

    assert [name for name in services if "hub-secret" in str(services[name])] == ["worker"]
    assert [name for name in services if "$secret" in str(services[name])] == ["gateway"]


def test_the_gpu_file_and_the_monitoring_profile(tmp_path):
    (tmp_path / ".env").write_text("COMPOSE_PROFILES=monitoring\n")

    services = compose_services(tmp_path / ".env", "docker-compose.gpu.yml")

    assert {"prometheus", "grafana", "jaeger"} < set(services)
    assert services["worker"]["build"]["target"] == "worker-gpu"
    assert services["gateway"]["environment"]["TOKENLOOM_OTLP_ENDPOINT"] == "http://jaeger:4317"
    for service in services.values():
        assert_understood(service.get("environment", {}))
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        # A file of the clone would keep its mode, and the container's user might not read it.
        assert not [m for m in service.get("volumes", []) if m["source"].startswith(str(ROOT))]


def test_the_chart_passes_lint():
    subprocess.run([require("helm"), "lint", "--strict", CHART, "-f", EXAMPLE_VALUES], check=True)


def test_every_pod_is_confined_budgeted_and_given_time_to_hand_over(example):
    deployments = {name: one for (kind, name), one in example.items() if kind == "Deployment"}

    assert len(deployments) == 7
    for name, deployment in deployments.items():
        pod, variables = pod_of(deployment), variables_of(deployment)
        (container,) = pod["containers"]
        assert_understood(variables)
        assert pod["enableServiceLinks"] is False
        for one in (container, *pod.get("initContainers", [])):
            assert one["securityContext"]["readOnlyRootFilesystem"]
        assert (
            example["PodDisruptionBudget", name]["spec"]["selector"]
            == (deployment["spec"]["selector"])
        )
        if name not in ("t-registry", "t-store"):
            delay = container["lifecycle"]["preStop"]["sleep"]["seconds"] if "gate" in name else 0
            needed = delay + int(variables["TOKENLOOM_GRACE_PERIOD"])
            assert pod["terminationGracePeriodSeconds"] > needed


def test_each_model_gets_its_own_hardware_source_and_scaling(example):
    on_gpus, on_cpus = (
        example["Deployment", f"t-worker-{n}"] for n in ("qwen3-8b", "support-v1-2")
    )

    assert pod_of(on_gpus)["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert "replicas" not in on_gpus["spec"]
    assert example["HorizontalPodAutoscaler", "t-worker-qwen3-8b"]["spec"]["maxReplicas"] == 8
    assert "gpu" not in str(on_cpus) and on_cpus["spec"]["replicas"] == 2
    assert variables_of(on_cpus)["TOKENLOOM_MODEL"] == "/models/support/final"
    assert "TOKENLOOM_THREADS" not in variables_of(on_gpus) | variables_of(on_cpus)


def test_a_model_with_several_gpus_is_split_between_them():
    objects = chart_objects("--set-json", 'models=[{"name": "m", "model": "a/b", "gpus": 4}]')

    pod = pod_of(deployment := objects["Deployment", "t-worker-m"])
    assert variables_of(deployment)["TOKENLOOM_TENSOR_PARALLEL"] == "4"
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert {"name": "shm", "mountPath": "/dev/shm"} in pod["containers"][0]["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]


def test_a_cpu_worker_without_a_limit_gets_threads_for_its_request():
    models = '[{"name": "m", "model": "a/b", "resources": {"requests": {"cpu": "2500m"}}}]'

    objects = chart_objects("--set-json", f"models={models}")

    assert variables_of(objects["Deployment", "t-worker-m"])["TOKENLOOM_THREADS"] == "3"


def test_a_model_can_override_a_default_with_zero_or_false():
    models = '[{"name": "m", "model": "a/b", "gpus": 0, "surge": false, "env": {"BIG": 1048576}}]'

    objects = chart_objects("--set", "worker.gpus=1", "--set-json", f"models={models}")

    deployment = objects["Deployment", "t-worker-m"]
    assert "gpu" not in str(deployment)
    assert deployment["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert variables_of(deployment)["BIG"] == "1048576"


def test_an_empty_list_of_peers_opens_no_mesh_port():
    objects = chart_objects("--set-json", "networkPolicy.metricsFrom=[]")

    (rule,) = objects["NetworkPolicy", "t-mesh"]["spec"]["ingress"]
    assert [list(peer) for peer in rule["from"]] == [["podSelector"]]


def test_a_worker_may_call_another_as_the_gateway_does(example):
    worker, gateway = (example["Deployment", n] for n in ("t-worker-qwen3-8b", "t-gateway"))
    rule, _ = example["NetworkPolicy", "t-mesh"]["spec"]["ingress"]
    (peer,) = rule["from"]
    labels = worker["spec"]["template"]["metadata"]["labels"]

    assert {"port": 21002} in rule["ports"]
    assert peer["podSelector"]["matchLabels"].items() <= labels.items()
    for name in ("TOKENLOOM_MESH_TOKEN", "TOKENLOOM_REGISTRY"):
        assert variables_of(worker)[name] == variables_of(gateway)[name]


def test_an_existing_secret_must_hold_the_token_and_the_keys():
    objects = chart_objects("--set", "secrets.existingSecret=mine")

    variables = variables_of(objects["Deployment", "t-gateway"])
    assert "Secret" not in {kind for kind, _ in objects}
    assert variables["TOKENLOOM_API_KEYS"] == {"secretKeyRef": {"name": "mine", "key": "api-keys"}}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("worker.gpu=1", "gpu"),
        ('models=[{"name": "Qwen/Qwen3", "model": "a"}]', "name"),
        ('models=[{"name": "a.b", "model": "a"}, {"name": "a-b", "model": "b"}]', "two entries"),
        ('models=[{"name": "a", "model": "a", "engine": {"name": "vllm"}}]', "give a `gpus`"),
        ('models=[{"name": "a", "model": "a", "engine": {"name": "tgi"}}]', "llama.cpp"),
        ('secrets={"existingSecret": "mine", "hfToken": "x"}', "put them in that Secret"),
        ('store.databaseUrl="/data/store.sqlite"', "replicas cannot share SQLite"),
        (
            'store={"databaseUrl": "postgres://db", "existingSecret": "a"}',
            "in store.existingSecret",
        ),
        ('store.retention="7"', "retention"),
        ('secrets.keys=[{"name": "a"}]', "key"),
        ('secrets.keys=[{"name": "a", "key": "k", "maxConcurrent": 1}]', "maxConcurrent"),
        ('secrets.keys=[{"name": "a", "key": "k", "max_concurrent": 0}]', "max_concurrent"),
        (
            'secrets={"existingSecret": "mine", "keys": [{"name": "a", "key": "k"}]}',
            "name it in secrets.existingKeysSecret",
        ),
        (
            'secrets={"existingKeysSecret": "mine", "keys": [{"name": "a", "key": "k"}]}',
            "name it in secrets.existingKeysSecret",
        ),
    ],
)
def test_mistaken_values_are_refused_by_name(values, cause):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        chart_objects("--set-json", values)

    assert cause in refusal.value.stderr
