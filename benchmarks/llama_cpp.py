"""llama.cpp's server: the peer in comparisons, and an outside engine behind a worker."""

from contextlib import suppress
from pathlib import Path

import httpx2

from benchmarks.mesh import WORKER
from benchmarks.section import Setup
from harness.cluster import DIRECT, SMOLLM, Cluster, Service, eventually, free_port

MODEL = "m"


class LlamaServer:
    def __init__(self, cluster: Cluster, setup: Setup, gguf: Path, *flags: object) -> None:
        self._cluster, port = cluster, free_port()
        self.url = f"http://127.0.0.1:{port}/v1"
        self._command = [setup.program("llama-server"), "--model", gguf, "--alias", MODEL]
        self._command += ["--host", "127.0.0.1", "--port", port, "--offline", *flags]
        self.start()

    def start(self) -> None:
        self.service = self._cluster.start(self._command)
        eventually(self._is_ready, 300)

    def start_worker(self) -> Service:
        """One that exchanges token ids with this server."""
        flags = [MODEL, "--upstream", self.url, "--tokenizer", SMOLLM]
        return self._cluster.workers(1, *flags, command=WORKER)[0]

    def _is_ready(self) -> bool:
        assert self.service.process.poll() is None, self.service.log
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{self.url}/health", **DIRECT).status_code == 200
        return False
