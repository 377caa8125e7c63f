"""What the gateway costs, in front of a worker whose tokens are free.

Client and worker share the machine, so rates are per second of the gateway's own CPU time.
"""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import uvloop

from benchmarks.mesh import cpu_seconds, quiet_cluster, resident_bytes
from benchmarks.overhead.sse_reader import CHAT, Reader, chat_request, prose
from benchmarks.section import MIB, Setup, Table
from harness.cluster import FREE_WORKER, Gateway, Service
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub

PROMPT, ANSWER, STREAMS = 500, 250, 200  # the usual load, in tokens and streams
# Slow enough for the gateway to keep up, so that every token is read and written by itself.
PACED_TOKENS_PER_SECOND = 10_000


@contextmanager
def free_mesh(step_seconds: float = 0, processes: int = 1) -> Iterator[tuple[Service, Gateway]]:
    with quiet_cluster() as cluster:
        worker = cluster.worker("--step-seconds", step_seconds, command=FREE_WORKER)
        yield worker, cluster.gateway("--processes", processes)


async def first_token_over_grpc(call: grpc.aio.StreamStreamCall, prompt_tokens: int) -> float:
    chat = pb.Chat(messages=[{"role": "user", "content": prose(prompt_tokens)}])
    spec = pb.GenerationSpec(model="free", chat=chat, parameters={"max_tokens": 1})
    request = pb.GenerateRequest(id=1, start=pb.Start(spec=spec))
    began, seconds, kinds = time.perf_counter(), 0.0, []
    await call.write(request)
    while "finished" not in kinds:
        kinds = [event.WhichOneof("kind") for event in (await call.read()).events]
        seconds = time.perf_counter() - began if "delta" in kinds else seconds
    return seconds


async def latency(runs: int) -> dict[str, str]:
    """One request at a time, on open connections, the two ways in turn."""
    with free_mesh() as (worker, gateway):
        reader, request = await Reader.connect(gateway.port), chat_request(PROMPT, 1)
        async with grpc.aio.insecure_channel(worker.address) as channel:
            call, direct, through = GenerateServiceStub(channel).Generate(), [], []
            for _ in range(runs):
                await asyncio.sleep(0.002)  # each request finds the mesh asleep
                direct.append(await first_token_over_grpc(call, PROMPT))
                await asyncio.sleep(0.002)
                assert await reader.ask(request) == 1
                through.append(reader.first_token_seconds)
    ways = [statistics.quantiles(way, n=100, method="inclusive") for way in (through, direct)]
    median, p99 = (1000 * (ways[0][index] - ways[1][index]) for index in (49, 98))
    return {
        "Added to a first token, median": f"**{median:.1f} ms**",
        "Added to a first token, 99th percentile": f"{p99:.1f} ms",
    }


async def stream(
    gateway: Gateway, streams: int, rounds: int, path: str = CHAT
) -> tuple[float, float]:
    """Tokens for each second of the gateway's CPU time, and for each second."""

    async def converse(reader: Reader) -> None:
        for _ in range(rounds):
            assert await reader.ask(request) == ANSWER
        reader.transport.close()

    request, port = chat_request(PROMPT, ANSWER, path), gateway.port
    readers = [await Reader.connect(port) for _ in range(streams)]
    await asyncio.gather(*(reader.ask(chat_request(1, 1)) for reader in readers))  # warms up
    cpu_before, began = cpu_seconds(gateway), time.perf_counter()
    await asyncio.gather(*map(converse, readers))
    cpu, wall = cpu_seconds(gateway) - cpu_before, time.perf_counter() - began
    tokens = streams * ANSWER * rounds
    return tokens / cpu, tokens / wall


async def rates(streams: int) -> dict[str, str]:
    with free_mesh(streams / PACED_TOKENS_PER_SECOND) as (_, gateway):
        chats, _ = await stream(gateway, streams, rounds=2)
        messages, _ = await stream(gateway, streams, rounds=1, path="/v1/messages")
    figures = {
        "Tokens per CPU second": f"**{chats:,.0f}**",
        "The same on `/v1/messages`": f"{messages:,.0f}",
    }
    for count in (1, 2):
        with free_mesh(processes=count) as (_, gateway):
            _, rate = await stream(gateway, streams, rounds=4)
        figures[f"Tokens per second, unpaced, with `--processes {count}`"] = f"{rate:,.0f}"
    return figures


async def memory(streams: int, tokens: int) -> dict[str, str]:
    """Streams join one by one while the others run, and stay open until each has `tokens`."""
    with free_mesh(0.1) as (_, gateway):
        port, readers = gateway.port, []
        await (await Reader.connect(port)).ask(chat_request(PROMPT, 1))
        idle = resident_bytes(gateway)
        for _ in range(streams):
            readers.append(await Reader.connect(port))
            readers[-1].ask(chat_request(PROMPT, 100 * ANSWER))
            await asyncio.sleep(0.002)
        while min(reader.tokens for reader in readers) < tokens:
            await asyncio.sleep(0.1)
        each = (resident_bytes(gateway) - idle) / streams
        for reader in readers:
            reader.transport.abort()
    return {
        "Memory when idle": f"{idle / MIB:.0f} MiB",
        f"Memory for each of {streams:,} open streams": f"{each / 1024:.0f} KiB",
    }


def measure(setup: Setup) -> Table:
    figures = uvloop.run(latency(setup.sized(1000, smoke=10)))
    figures |= uvloop.run(rates(setup.sized(STREAMS, smoke=20)))
    figures |= uvloop.run(memory(*setup.sized((10 * STREAMS, 50), smoke=(20, 2))))
    return [{"What": name, "Result": value} for name, value in figures.items()]
