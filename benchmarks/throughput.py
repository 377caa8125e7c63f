"""Output tokens per second of OpenAI-compatible servers that are already running, side by side.

    python -m benchmarks.throughput http://127.0.0.1:8000/v1 http://127.0.0.1:8080/v1

Servers take turns with the same prompts. Each figure is the median of three runs.
"""

import argparse
import asyncio
import random
import statistics
import time
from typing import NamedTuple

import openai

WORDS = ["sun", "road", "house", "tree", "water", "stone", "bird", "town", "field", "wind", "door"]
RUNS = 3


class Workload(NamedTuple):
    at_once: int
    requests: int
    shared_words: int  # a word is a token
    own_words: int
    answer_tokens: int


WORKLOADS = {
    "one stream": Workload(1, 3, 0, 40, 128),
    "16 streams": Workload(16, 32, 0, 72, 64),
    "shared prefix": Workload(8, 16, 1000, 32, 32),
}


async def tokens_per_second(url: str, load: Workload, seed: str) -> float:
    rng = random.Random(seed)
    shared = rng.choices(WORDS, k=load.shared_words)
    prompts = [shared + rng.choices(WORDS, k=load.own_words) for _ in range(load.requests + 1)]
    # llama.cpp drops a connection after a stream, sometimes under the next request.
    options = {"api_key": "none", "max_retries": 0, "default_headers": {"Connection": "close"}}
    async with openai.AsyncOpenAI(base_url=url, **options) as client:
        model = (await client.models.list()).data[0].id

        async def ask(words: list[str], tokens: int) -> int:
            chunks = await client.completions.create(
                model=model,
                prompt=" ".join(words),
                max_tokens=tokens,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"ignore_eos": True},
            )
            return [chunk.usage async for chunk in chunks if chunk.usage][-1].completion_tokens

        async def work_off() -> int:
            tokens = 0
            while prompts:
                tokens += await ask(prompts.pop(), load.answer_tokens)
            return tokens

        await ask(prompts.pop(), 4)  # warms the server, and caches the shared prefix
        started = time.perf_counter()
        counts = await asyncio.gather(*(work_off() for _ in range(load.at_once)))
        return sum(counts) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    urls = parser.parse_args().urls
    for name, load in WORKLOADS.items():
        seeds = [f"{time.time()} {run}" for run in range(RUNS)]  # new, so that nothing is cached
        runs = [[asyncio.run(tokens_per_second(url, load, seed)) for url in urls] for seed in seeds]
        rates = [statistics.median(column) for column in zip(*runs, strict=True)]
        print(f"{name}: " + ", ".join(f"{rate:.0f} ({rate / rates[-1]:.2f}x)" for rate in rates))


if __name__ == "__main__":
    main()
