"""Starts services as real processes on loopback, and ends them."""

import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

import tokenloom
from harness import brake
from tokenloom_service.summary import summarize

ROOT = Path(__file__).parents[1]
TOKENLOOM = [sys.executable, "-m", "tokenloom_cli"]
STUB_WORKER = [sys.executable, "-m", "harness.stub_worker"]
FREE_WORKER = [sys.executable, "-m", "harness.free_worker"]
INTERPRETED_WORKER = [sys.executable, "-m", "harness.interpreter"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Options for httpx2, which would otherwise read every CA certificate again for each request.
DIRECT = {"trust_env": False, "timeout": 60, "verify": ssl.create_default_context()}

_MAIN = "from tokenloom_cli.main import run; run()"
_reserved = []


def eventually(condition, seconds=30):
    """Waits for a true value, and returns it. The limit is generous, and measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """One that refuses connections until a server asks for it by number.

    It stays bound, so that Linux gives it to nobody who asks for port 0 meanwhile.
    """
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def run(*arguments, **options):
    """Runs a tokenloom command to its end."""
    command = [*TOKENLOOM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


class Service:
    def __init__(self, command, env=None, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def logged(self, pattern, seconds=200):
        def search():
            alive = self.process.poll() is None
            match = re.search(pattern, self.log)
            assert match or alive, f"exited without logging {pattern!r}:\n{self.log}"
            return match

        return eventually(search, seconds)

    @property
    def port(self):
        return int(self.logged(r"ready on \S+:(\d+)")[1])

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(60)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()

    def close(self):
        self.kill()
        print(f"--- {' '.join(self.process.args[1:])}\n{self.log[-5000:]}")  # shown on failure
        self._log.close()


class Gateway(Service):
    """It imports its clients on use, since benchmarks.gpu runs where none is installed."""

    @property
    def port(self):
        return int(self.logged(r'gateway(?::|", "message":) "?ready on \S+:(\d+)')[1])

    @property
    def url(self):
        return f"http://{self.address}"

    @property
    def grpc_address(self):
        return f"127.0.0.1:{self.logged(r'gRPC on port ([0-9]+)')[1]}"

    def get(self, path, **options):
        import httpx2

        return httpx2.get(self.url + path, **DIRECT, **options)

    def post(self, path, body=None, **options):
        import httpx2

        return httpx2.post(self.url + path, json=body, **DIRECT, **options)

    def stream(self, path, body, **options):
        import httpx2

        url, body = self.url + path, body | {"stream": True}
        return httpx2.stream("POST", url, json=body, **DIRECT, **options)

    def openai(self, api_key="none", strict=True):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            _strict_response_validation=strict,
        )

    def anthropic(self, api_key="none"):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url, api_key=api_key, max_retries=0, _strict_response_validation=True
        )

    def workers(self, **options):
        return self.get("/mesh/workers", **options).json()["workers"]


class Cluster(ExitStack):
    """A mesh that a test builds up. `flags` go to every service."""

    def __init__(self, *flags, env=None):
        super().__init__()
        self.flags, self.env = flags, env
        self.registries = []
        self._brake = Path(self.enter_context(tempfile.TemporaryDirectory())) / "brake"

    @property
    def addresses(self):
        if not self.registries:
            self.registry()
        return ",".join(self.registries)

    def start(self, command, kind=Service, **options):
        service = kind(command, **({"env": self.env} | options))
        self.callback(service.close)
        return service

    def registry(self, *flags, port=0):
        registry = self.start([*TOKENLOOM, "registry", "--port", port, *self.flags, *flags])
        if registry.address not in self.registries:
            self.registries.append(registry.address)
        return registry

    def store(self, database, *flags, port=0):
        """Starts one and does not wait for it. A gateway takes its `address` as --store."""
        own = ["--database", database, "--registry", self.addresses, "--port", port]
        return self.start([*TOKENLOOM, "store", *own, *self.flags, *flags])

    def worker(self, *flags, command=STUB_WORKER):
        """Starts one and does not wait for it."""
        return self.start(
            [*command, "--registry", self.addresses, "--port", 0, *self.flags, *flags],
            env=(self.env or {}) | {brake.VARIABLE: str(self._brake)},
        )

    def brake(self, after=0, seconds=0.25):
        """In this block, each stub worker takes `after` steps as usual, and then `seconds` each."""
        return brake.applied(self._brake, after, seconds)

    def workers(self, count, *flags, command=STUB_WORKER):
        workers = [self.worker(*flags, command=command) for _ in range(count)]
        for worker in workers:
            worker.logged("registered with")
        return workers

    def gateway(self, *flags, setup=None, healthy=True):
        """`setup` is Python that runs first, in the gateway's process."""
        ports = ["--port", 0, "--grpc-port", 0]
        program = [sys.executable, "-c", f"{setup}\n{_MAIN}"] if setup else TOKENLOOM
        command = [*program, "gateway", "--registry", self.addresses, *ports, *self.flags, *flags]
        gateway = self.start(command, Gateway)
        if healthy:
            eventually(lambda: gateway.get("/health").status_code == 200)
        return gateway

    def client(self, address=None, **options):
        return self.enter_context(tokenloom.Client(address or self.addresses, **options))


def listing(client):
    return summarize(client.workers())["workers"]


def load_of(client, *fields):
    """The sum of some load fields over all workers."""
    return sum(worker[field] for worker in listing(client) for field in fields)


def idle(client):
    return load_of(client, "running", "waiting", "paused", "cache_tokens_used") == 0


def settled_token_count(client):
    """How many tokens the workers have generated, once that has stopped changing."""
    counts = [load_of(client, "generated_tokens")]
    # A late report repeats the count too, but shows the generation as running.
    while len(counts) < 2 or counts[-1] != counts[-2] or load_of(client, "running"):
        time.sleep(1.5)  # the count is reported each second
        counts.append(load_of(client, "generated_tokens"))
    return counts[-1]
