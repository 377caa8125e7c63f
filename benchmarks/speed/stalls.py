"""The gaps in four running streams while long prompts arrive, one after another."""

import asyncio
import itertools
import statistics
import time

import openai

from benchmarks.llama_cpp import MODEL, LlamaServer
from benchmarks.mesh import REAL_WORKER, gateway_for, quiet_cluster
from benchmarks.section import CORES, Setup, Table, figure
from harness.loads.hostile import words

STREAMS, PROMPTS = 4, 5


def measure(setup: Setup) -> Table:
    with quiet_cluster() as cluster:
        worker = cluster.worker("--name", MODEL, "--speculate", 0, command=REAL_WORKER)
        ours, tokens = gateway_for(cluster, [worker]), setup.sized(1000, smoke=20)
        table = [{"Server": "tokenloom"} | asyncio.run(stalls(f"{ours.url}/v1", tokens))]
        worker.kill()
        flags = ["--threads", CORES, "-np", STREAMS + 1, "--ctx-size", 2048 * (STREAMS + 1)]
        peer = LlamaServer(cluster, setup, setup.gguf("135M", "f16"), *flags, "--cache-ram", 0)
        return [*table, {"Server": "llama.cpp"} | asyncio.run(stalls(peer.url, tokens))]


async def stalls(url: str, prompt_tokens: int) -> dict[str, str]:
    # llama.cpp drops a connection after a stream, sometimes under the next request.
    options = {"api_key": "none", "max_retries": 0, "default_headers": {"Connection": "close"}}
    async with openai.AsyncOpenAI(base_url=url, **options) as client:
        seeds = itertools.count()

        async def ask(prompt_tokens: int, answer_tokens: int, arrivals: list[float]) -> None:
            async for _ in await client.completions.create(
                model=MODEL,
                prompt=words(prompt_tokens, next(seeds)),
                max_tokens=answer_tokens,
                temperature=0,  # plain words: a token with no text would join two gaps
                stream=True,
                extra_body={"ignore_eos": True},
            ):
                arrivals.append(time.perf_counter())

        streams: list[list[float]] = [[] for _ in range(STREAMS)]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ask(30, 1500, arrivals)) for arrivals in streams]
            while not all(streams):
                await asyncio.sleep(0.1)
            started = time.perf_counter()
            for _ in range(PROMPTS):
                await ask(prompt_tokens, 1, [])
            each = (time.perf_counter() - started) / PROMPTS
            await asyncio.sleep(0.2)  # so that the last gap is closed
            for task in tasks:
                task.cancel()
    gaps = [b - a for times in streams for a, b in itertools.pairwise(times) if b > started]
    p99 = statistics.quantiles(gaps, n=100, method="inclusive")[-1]
    return {
        "Gap, 99th percentile": f"{1000 * p99:,.0f} ms",
        "Longest gap": f"{1000 * max(gaps):,.0f} ms",
        "A long prompt's first token": f"{figure(each)} s",
    }
