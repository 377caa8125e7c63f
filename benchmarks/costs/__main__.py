"""What the worst requests cost: the memory that each adds, and how long it holds an event loop.

    python -m benchmarks.costs [--cpu-time] [--list] [WORD ...]

Only rows whose names hold one of the words run, if any are given. Each gets a new gateway, and a
new worker if the last one has grown. Both are killed if they pass a cap on memory. On a busy
machine, --cpu-time counts the CPU time that the process used during a hold, not the time passed.
"""

import argparse
import ctypes
import multiprocessing
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.costs.rows import COMPLETIONS, ROWS
from benchmarks.costs.senders import KEY
from benchmarks.mesh import allow_many_connections, quiet_cluster, resident_bytes
from harness.cluster import SMOLLM, TOKENLOOM, Service, eventually, idle
from harness.loads.raw_http import PeakMemory, connect, head, reply
from harness.loads.streams import channel_to

MAX_ADDED_MB, MAX_HOLD_MS = 200, 100
CAP_BYTES = 3 * 2**30
REUSABLE_BYTES = 50 * 10**6  # a worker that has grown by more could hide what the next row adds
POLL_SECONDS = 0.005
# The probes have processes of their own, since a row's client can hold this one's GIL.
PROCESSES = multiprocessing.get_context("spawn")

Probe = Callable[[], object]


def save_tiny(folder: Path) -> None:
    """A random two-layer Llama, with SmolLM2's tokenizer."""
    import transformers

    from harness.models.checkpoints import save_checkpoint, tiny_model

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=32_768, **ids)
    save_checkpoint(folder, model, tokenizer)


def livez(port: int) -> Probe:
    connection = connect(port)
    return lambda: (connection.sendall(head()), reply(connection))


def health_check(port: int) -> Probe:
    check = health_pb2_grpc.HealthStub(channel_to(f"127.0.0.1:{port}")).Check
    return lambda: check(health_pb2.HealthCheckRequest())


def cpu_clock(pid: int) -> int:
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return clock.value


def watch(pipe: Any, opener: Callable[[int], Probe], port: int, pid: int, cpu_time: bool) -> None:
    """Probes a service until it is told to stop, and then tells the longest wait."""
    clock = cpu_clock(pid) if cpu_time else time.CLOCK_MONOTONIC
    probe, longest = opener(port), 0.0
    probe()
    pipe.send("ready")
    with suppress(OSError, grpc.RpcError):  # it has died
        while not pipe.poll(POLL_SECONDS):
            began = time.clock_gettime(clock)
            probe()
            longest = max(longest, time.clock_gettime(clock) - began)
    pipe.send(longest)


def enforce_cap(pids: list[int]) -> None:
    """By resident size. A limit on address space would count what threads only reserve."""
    with suppress(psutil.Error):
        processes = list(map(psutil.Process, pids))
        while True:
            time.sleep(10 * POLL_SECONDS)
            for process in processes:
                if process.memory_info().rss > CAP_BYTES:
                    process.kill()


@contextmanager
def in_background(target: Callable[..., None], *arguments: object) -> Iterator[None]:
    process = PROCESSES.Process(target=target, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextmanager
def measured(
    service: Service, opener: Callable[[int], Probe], cpu_time: bool
) -> Iterator[list[float]]:
    """Afterwards the list has the megabytes added and the longest hold, in milliseconds."""
    pipe, other_end = PROCESSES.Pipe()
    with in_background(watch, other_end, opener, service.port, service.process.pid, cpu_time):
        pipe.recv()
        memory, figures = PeakMemory(service), []
        yield figures
        pipe.send("stop")
        hold_ms = pipe.recv() * 1e3
        figures += [memory.added_mb if service.process.poll() is None else float("inf"), hold_ms]


def run_rows(names: list[str], model: Path, cpu_time: bool) -> Iterator[bool]:
    waiting = deque(names)
    while waiting:
        with quiet_cluster() as mesh:
            (worker,) = mesh.workers(1, model, command=[*TOKENLOOM, "worker"])
            (client := mesh.client()).complete("Hi", max_tokens=16).result()
            worn_bytes = resident_bytes(worker) + REUSABLE_BYTES
            while waiting and worker.process.poll() is None and resident_bytes(worker) < worn_bytes:
                eventually(lambda client=client: idle(client), 120)
                yield run_row(waiting.popleft(), mesh.addresses, worker, cpu_time)


def run_row(name: str, registry: str, worker: Service, cpu_time: bool) -> bool:
    """Prints the row. Returns whether it kept within the bounds."""
    send = ROWS[name]()
    with quiet_cluster() as cluster:
        cluster.registries = [registry]
        gateway = cluster.gateway("--api-keys", KEY)
        gateway.post(COMPLETIONS, {"prompt": "Hi"}, headers={"x-api-key": KEY})
        with (
            in_background(enforce_cap, [gateway.process.pid, worker.process.pid]),
            measured(gateway, livez, cpu_time) as at_gateway,
            measured(worker, health_check, cpu_time) as at_worker,
        ):
            try:
                outcome = send(gateway)
            except OSError as error:
                outcome = type(error).__name__
    figures = list(zip(at_gateway + at_worker, [MAX_ADDED_MB, MAX_HOLD_MS] * 2, strict=True))
    print_row(name, outcome, *(f"{x:.0f}{'!' if x > most else ' '}" for x, most in figures))
    return all(figure <= most for figure, most in figures)


def print_row(name: str, outcome: str, *figures: str) -> None:
    print(f"{name:40}{outcome:30}" + "".join(f"{figure:>12}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--list", action="store_true")
    options = parser.parse_args()
    names = [name for name in ROWS if any(word in name for word in options.words or [""])]
    if options.list:
        print(*names, sep="\n")
        return
    allow_many_connections()
    os.environ.setdefault("TOKENLOOM_DEVICE", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, PROCESSES) as pool:  # so that torch leaves memory again
            pool.submit(save_tiny, model := Path(folder) / "tiny").result()
        print_row("", "outcome", "gateway MB ", "hold ms ", "worker MB ", "hold ms ")
        within = list(run_rows(names, model, options.cpu_time))
    if not all(within):
        sys.exit(f"! is over {MAX_ADDED_MB} MB or {MAX_HOLD_MS} ms")


if __name__ == "__main__":
    main()
