"""The Docker engine that DOCKER_HOST names, and its containers."""

import json
import os
import re
import subprocess

import pytest

from harness.cluster import eventually


class Engine:
    def __init__(self, home):
        # With no other variable and an empty home, no setting of the user's changes a check.
        self.environment = {name: os.environ[name] for name in ("DOCKER_HOST", "PATH")}
        self.environment |= {"HOME": str(home), "DOCKER_BUILDKIT": "0"}

    def run(self, *command, check=True, cwd=None, **variables):
        done = subprocess.run(
            list(map(str, command)),
            cwd=cwd,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def docker(self, *arguments, **options):
        return self.run("docker", *arguments, **options).stdout.strip()

    def inspect(self, name):
        return json.loads(self.docker("inspect", name))[0]

    def host_address(self, network):
        """Where the containers of that network reach this machine."""
        return self.inspect(network)["IPAM"]["Config"][0]["Gateway"]

    def require_image(self, name):
        if not self.docker("images", "--quiet", name):
            pytest.skip(f"needs `docker pull {name}`")

    def remove_image(self, name):
        """Keeps the layers under it, which are the next run's build cache."""
        self.docker("rmi", "--no-prune", name, check=False)


class Container:
    def __init__(self, engine, id):
        self.engine, self.id = engine, id

    @property
    def state(self):
        return self.engine.inspect(self.id)["State"]

    @property
    def healthy(self):
        return self.state["Health"]["Status"] == "healthy"

    @property
    def address(self):
        """On the mesh's network."""
        networks = self.engine.inspect(self.id)["NetworkSettings"]["Networks"]
        (network,) = (one for name, one in networks.items() if not name.endswith("_engine"))
        return network["IPAddress"]

    @property
    def log(self):
        done = self.engine.run("docker", "logs", self.id)
        return done.stdout + done.stderr

    def logged(self, pattern):
        return eventually(lambda: re.search(pattern, self.log), 300)

    def execute(self, *command, check=True):
        return self.engine.run("docker", "exec", self.id, *command, check=check)

    def gauge(self, name):
        """Read inside the container, since the port for metrics is not published."""
        read = (
            "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9400').read().decode())"
        )
        metrics = self.execute("python", "-c", read).stdout
        return float(re.search(rf"^tokenloom_{name}\b.* (\S+)$", metrics, re.MULTILINE)[1])

    def url(self, port):
        """Where a published port is on this machine."""
        return f"http://{self.engine.docker('port', self.id, port)}"

    def stop(self):
        """Returns the exit code."""
        self.engine.docker("stop", self.id)
        return self.state["ExitCode"]
