"""Runs the images as confined processes, each in a network namespace, with DNS between them."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
from huggingface_hub import constants, snapshot_download

from deploy.checks.images import IMAGES, sandbox
from tests.support.cluster import SMOLLM, Service

_SUBNET = "10.87.0"


def copy_model_into(cache):
    """The network leads nowhere, so the model comes as an earlier download would have left it."""
    snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"])
    name = f"models--{SMOLLM.replace('/', '--')}"
    shutil.copytree(f"{constants.HF_HUB_CACHE}/{name}", cache / "huggingface/hub" / name)
    subprocess.run(["chown", "-R", "--reference", cache, cache / "huggingface"], check=True)


class Host:
    def __init__(self, namespace, address):
        self.namespace, self.address = namespace, address
        self.prefix = ["ip", "netns", "exec", namespace]

    def run(self, *command):
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True, timeout=100)

    def configure(self, *commands):
        batch = "\n".join(["link set lo up", *commands])
        subprocess.run(
            ["ip", "-n", self.namespace, "-batch", "-"], input=batch.encode(), check=True
        )


class Container(Service):
    def __init__(self, host, inside, command):
        self.host, self._inside = host, inside
        super().__init__([*host.prefix, *inside, *command])

    def execute(self, *command):
        return self.host.run(*self._inside, *command)

    def stop(self):
        """Sends SIGTERM to the service, since bubblewrap passes on no signals."""
        psutil.Process(self.process.pid).children()[0].terminate()

    def close(self):
        for child in psutil.Process(self.process.pid).children() if self.running else []:
            child.kill()
        super().close()

    @property
    def running(self):
        return self.process.poll() is None


class Network(ExitStack):
    """A bridge, in a namespace of its own that stands for the machine outside the containers."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._count, self._names = folder, 0, {}

    def __enter__(self):
        self.outside = self._namespace()
        self.outside.configure(
            # Without an address of its own it takes a new port's, and its neighbours lose it.
            "link add name hub address 02:00:00:00:00:01 up type bridge",
            f"addr add {self.outside.address}/24 dev hub",
        )
        self.resolv_conf = self._folder / "resolv.conf"
        self.resolv_conf.write_text(f"nameserver {self.outside.address}\n")
        (self._folder / "hosts").touch()
        options = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]
        options += ["--local=/#/", f"--addn-hosts={self._folder}/hosts"]
        self._dns = self.start([*self.outside.prefix, "dnsmasq", *options])
        self._dns.logged("read ")
        return self

    def start(self, command):
        service = Service(command)
        self.callback(service.close)
        return service

    def host(self, name):
        host, link = self._namespace(), f"veth{self._count}"
        self.outside.configure(
            f"link add name {link} up master hub type veth peer name eth0 netns {host.namespace}"
        )
        host.configure(f"addr add {host.address}/24 dev eth0", "link set eth0 up")
        self._names[host.address] = name
        self._publish()
        return host

    def forget(self, container):
        del self._names[container.host.address]
        self._publish()

    def volume(self, name, target, path):
        """Like Docker's, a new one takes its owner from the image."""
        if not (volume := self._folder / name).exists():
            volume.mkdir()
            owner = (IMAGES / target / path.lstrip("/")).stat()
            os.chown(volume, owner.st_uid, owner.st_gid)
        return volume

    def container(self, name, target, arguments, environment, volumes):
        """The root is read-only, and the user is the image's, without capabilities."""
        config = json.loads((IMAGES / target / "config.json").read_text())
        variables = config["ENV"] | {"HOME": "/home/tokenloom", "HF_HUB_OFFLINE": "1"} | environment
        inside = sandbox(IMAGES / target, variables, writable=False)
        inside += ["--ro-bind", self.resolv_conf, "/etc/resolv.conf"]
        for path, volume in volumes.items():
            inside += ["--bind", volume, path]
        inside += ["setpriv", f"--reuid={config['USER']}", f"--regid={config['USER']}"]
        inside += ["--clear-groups", "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]
        container = Container(self.host(name), inside, [*config["ENTRYPOINT"], *arguments])
        self.callback(container.close)
        return container

    @contextmanager
    def chat(self, key, **fields):
        """Yields the pieces of an answer that curl streams from the gateway, and its worker."""
        message = {"role": "user", "content": "What is the capital of France?"}
        body = {"messages": [message], "temperature": 0, "stream": True} | fields
        gateway = next(address for address, name in self._names.items() if "gateway" in name)
        command = ["curl", "-sSNi", "--noproxy", "*", "-H", f"Authorization: Bearer {key}"]
        command += [f"{gateway}:8000/v1/chat/completions", "-d", json.dumps(body)]
        with subprocess.Popen([*self.outside.prefix, *command], stdout=-1, text=True) as curl:
            assert " 200 " in curl.stdout.readline(), curl.stdout.read()
            headers = dict(line.strip().split(": ", 1) for line in iter(curl.stdout.readline, "\n"))
            yield _pieces(curl.stdout), headers["x-tokenloom-worker"].split(":")[0]

    def _namespace(self):
        self._count += 1
        host = Host(f"tokenloom-{os.getpid()}-{self._count}", f"{_SUBNET}.{self._count}")
        subprocess.run(["ip", "netns", "add", host.namespace], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", host.namespace])
        return host

    def _publish(self):
        lines = [f"{address} {name}\n" for address, name in self._names.items()]
        (self._folder / "hosts").write_text("".join(lines))
        self._dns.signal(signal.SIGHUP)


def _pieces(lines):
    for line in lines:
        if line.startswith("data: [DONE]"):
            return
        if line.startswith("data: "):
            for choice in json.loads(line[6:])["choices"]:
                yield choice["delta"].get("content") or ""
    raise AssertionError("the stream was cut short")
