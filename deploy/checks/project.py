"""A compose project in a clone of its own, under a name that nothing else on the engine has."""

import json
import secrets
import subprocess

from deploy.checks.engine import Container
from harness.cluster import ROOT

# What a user would add to serve a folder. Prometheus' port is any free one.
_OVERRIDE = """
services:
  worker:
    volumes: [{models}:/models:ro]
  prometheus:
    ports: !override ["127.0.0.1::9090"]
  grafana:
    ports: !reset []
"""
_SETTINGS = {"MODEL": "/models/final", "THREADS": "1", "HTTP_PORT": "0", "GRPC_PORT": "0"}
_BUILT = ("registry", "worker", "store", "gateway", "prometheus", "grafana")


def clone_privately(folder):
    """Copies the working tree, with the modes that `git clone` gives under umask 077."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    present = [name for name in names if (ROOT / name).is_file()]
    subprocess.run(["cp", "--parents", *present, folder], cwd=ROOT, umask=0o077, check=True)


class Project:
    def __init__(self, engine, folder, models):
        self.engine, self.folder = engine, folder
        self.name = f"tokenloom-check-{secrets.token_hex(4)}"
        self.network = f"{self.name}_default"
        clone_privately(folder)
        (folder / "docker-compose.override.yml").write_text(_OVERRIDE.format(models=models))
        self.configure()

    def configure(self, **settings):
        lines = [f"{name}={value}\n" for name, value in (_SETTINGS | settings).items()]
        example = (self.folder / ".env.example").read_text()
        (self.folder / ".env").write_text(example + "".join(lines))

    def compose(self, *arguments, check=True):
        command = ["docker-compose", "--project-name", self.name, *arguments]
        return self.engine.run(*command, cwd=self.folder, check=check)

    def image(self, service):
        return f"{self.name}-{service}"

    def containers(self, service):
        ids = self.compose("ps", "--all", "--quiet", service).stdout.split()
        return [Container(self.engine, id) for id in ids]

    def container(self, service):
        (container,) = self.containers(service)
        return container

    def listed(self):
        """The addresses of the workers that the registry knows."""
        status = self.container("gateway").execute("tokenloom", "status", "--json").stdout
        return sorted(worker["address"] for worker in json.loads(status)["workers"])

    def down(self, *options):
        print(self.compose("logs", "--tail=60").stdout)  # shown on failure
        self.compose("--profile=monitoring", "down", "--timeout=0", *options)

    def close(self):
        self.down("--volumes")
        for service in _BUILT:
            self.engine.remove_image(self.image(service))
