"""The chart's pods as processes: a model from a claim, and an update of the registries."""

import json
import shutil
from base64 import b64decode

from huggingface_hub import snapshot_download

from deploy.checks.containers import Network
from tests.support.cluster import SMOLLM, eventually
from tests.support.deployments import chart_objects, pod_of, variables_of

MODELS = [{"name": "tuned", "modelClaim": "checkpoints", "model": "final"}]


def passes(network, pod, probe):
    if "grpc" in probe:
        return not pod.execute(
            "python", "/opt/healthcheck.py", str(probe["grpc"]["port"])
        ).returncode
    url = f"{pod.host.address}:8000{probe['httpGet']['path']}"
    return not network.outside.run("curl", "--fail", "--noproxy", "*", url).returncode


def test_the_pods_serve_while_the_registries_are_replaced(tmp_path):
    objects = chart_objects("--set-json", f"models={json.dumps(MODELS)}")
    secret = {k: b64decode(v).decode() for k, v in objects["Secret", "t-secrets"]["data"].items()}
    model = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"])
    shutil.copytree(model, tmp_path / "models/final")

    def start(name, target):
        deployment = objects["Deployment", name]
        (container,) = pod_of(deployment)["containers"]
        variables = {
            name: value if isinstance(value, str) else secret.get(value["secretKeyRef"]["key"], "")
            for name, value in variables_of(deployment).items()
        }
        volumes = {
            mount["mountPath"]: network.volume(mount["name"], target, mount["mountPath"])
            for mount in container.get("volumeMounts", [])
            if mount["name"] in ("cache", "models")  # every sandbox has the others
        }
        pod = network.container(name, target, container["args"], variables, volumes)
        pod.logged("ready on")
        for probe in (value for key, value in container.items() if key.endswith("Probe")):
            eventually(lambda probe=probe: passes(network, pod, probe))
        return pod

    def answers():
        with network.chat(secret["api-keys"], model="tuned", max_tokens=12) as (pieces, _):
            return "Paris" in "".join(pieces)

    with Network(tmp_path) as network:
        registries = [start("t-registry", "slim") for _ in range(2)]
        worker = start("t-worker-tuned", "worker")
        start("t-gateway", "slim")
        for old in registries:
            new = start("t-registry", "slim")
            worker.logged(f"registered with {new.host.address}:", 30)
            network.forget(old)
            old.stop()
            assert old.wait() == 0
            assert answers()

        # The gateway can hear of this one only from registries that it did not know at its start.
        start("t-worker-tuned", "worker").logged("registered with")
        worker.stop()
        assert worker.wait() == 0
        assert answers()
