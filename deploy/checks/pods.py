"""Runs a chart's pods as containers, doing the part of a kubelet and of the cluster's DNS."""

import tempfile
from base64 import b64decode
from contextlib import ExitStack
from pathlib import Path

import httpx2

from deploy.checks.engine import Container
from harness.cluster import DIRECT, eventually
from tests.support.deployments import pod_of, variables_in


class Pods(ExitStack):
    def __init__(self, project, objects, claims):
        """`claims` has a folder for each PersistentVolumeClaim."""
        super().__init__()
        self._engine, self._objects, self._claims = project.engine, objects, claims
        self.network = f"{project.name}_pods"
        self._secret_folders = []
        self._images = {
            "tokenloom-slim:local": project.image("gateway"),
            "tokenloom-worker:local": project.image("worker"),
        }

    def __enter__(self):
        self._engine.docker("network", "create", self.network)
        self.callback(self._engine.docker, "network", "rm", self.network)
        return self

    def secret(self, name, key):
        return b64decode(self._objects["Secret", name]["data"].get(key, "")).decode()

    def upgrade(self, objects):
        """Updates the mounted Secrets, and replaces no pod."""
        self._objects = objects
        for folder, source in self._secret_folders:
            self._write_secret(folder, source)

    def start(self, name):
        """Starts a pod of that Deployment, and waits until its probes pass.

        Returns its main container, whose `sidecar` is the engine's container if the pod has one.
        """
        pod = pod_of(self._objects["Deployment", name])
        (spec,) = pod["containers"]
        network = [f"--network={self.network}", f"--network-alias={name}"]
        network += [f"--publish=127.0.0.1::{port['containerPort']}" for port in spec["ports"]]
        sidecar = None
        for sidecar_spec in pod.get("initContainers", []):
            sidecar = self._run(pod, sidecar_spec, network)
            _await_probes(sidecar, sidecar_spec)
            network = [f"--network=container:{sidecar.id}"]
        container = self._run(pod, spec, network)
        container.sidecar = sidecar
        container.logged("ready on")
        _await_probes(container, spec)
        return container

    def _run(self, pod, spec, network):
        user = "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
        options = ["--init", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
        options += [f"--user={user}", *network, *self._variables(spec), *self._mounts(pod, spec)]
        options += [f"--stop-timeout={pod.get('terminationGracePeriodSeconds', 30)}"]
        image = self._images.get(spec["image"], spec["image"])
        id = self._engine.docker("create", *options, image, *spec["args"])
        container = Container(self._engine, id)
        self.callback(self._remove, container)
        self._engine.docker("start", id)
        return container

    def _variables(self, spec):
        for name, value in variables_in(spec).items():
            if isinstance(value, dict):
                value = self.secret(value["secretKeyRef"]["name"], value["secretKeyRef"]["key"])
            yield f"--env={name}={value}"

    def _mounts(self, pod, spec):
        volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
        for mount in spec.get("volumeMounts", []):
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if claim := volume.get("persistentVolumeClaim"):
                yield f"--volume={self._claims[claim['claimName']]}:{path}:ro"
            elif source := volume.get("secret"):
                folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
                folder.chmod(0o755)
                for item in source["items"]:
                    (folder / item["path"]).symlink_to(f"..data/{item['path']}")
                self._write_secret(folder, source)
                self._secret_folders.append((folder, source))
                yield f"--volume={folder}:{path}:ro"
            else:
                yield f"--tmpfs={path}:exec,mode=1777"  # anyone may write to an emptyDir

    def _write_secret(self, folder, source):
        """As a kubelet does: it fills a new folder, and then swaps the link `..data`."""
        version = Path(tempfile.mkdtemp(dir=folder))
        version.chmod(0o755)
        for item in source["items"]:
            (version / item["path"]).write_text(self.secret(source["secretName"], item["key"]))
            (version / item["path"]).chmod(source.get("defaultMode", 0o644))
        (folder / "..new").symlink_to(version.name)
        (folder / "..new").replace(folder / "..data")

    def _remove(self, container):
        print(container.log[-5000:])  # shown on failure
        self._engine.docker("rm", "--force", "--volumes", container.id)


def _await_probes(container, spec):
    for probe in (value for key, value in spec.items() if key.endswith("Probe")):
        eventually(lambda probe=probe: _passes(container, probe), 120)


def _passes(container, probe):
    if "exec" in probe:
        return container.execute(*probe["exec"]["command"], check=False).returncode == 0
    if "tcpSocket" in probe:
        port = probe["tcpSocket"]["port"]
        connect = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
        return container.execute("python", "-c", connect, check=False).returncode == 0
    if "grpc" in probe:
        command = ["python", "/opt/healthcheck.py", probe["grpc"]["port"]]
        return container.execute(*command, check=False).returncode == 0
    return httpx2.get(container.url(8000) + probe["httpGet"]["path"], **DIRECT).is_success
