"""One caller that takes all that it can of a gateway on loopback, in one way at a time."""

import asyncio
import itertools
import json
import random
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager, suppress
from typing import NamedTuple

import aiohttp

ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
WORDS = ["sun", "road", "house", "tree", "water", "stone", "bird", "town", "field", "wind"]


class Load(NamedTuple):
    at_once: int
    body: Callable[[int], dict]  # by the request's number
    path: str = "/v1/completions"


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def loads(long_tokens):
    """`long_tokens` is how many words a long prompt has. It must fit the context."""
    megabytes, ids = words(1000, 0) * 1500, [77] * 2_000_000
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 2048
    slow_mask = {"grammar": "start: a+\na: a a | W\nW: /[a-z ]/", "max_tokens": 30_000}
    return {
        "every slot": Load(1, lambda n: {"prompt": "Hi", "n": 128} | ENDLESS),
        "urgent": Load(1, lambda n: {"prompt": "Hi", "n": 128, "priority": -(10**9)} | ENDLESS),
        "flood": Load(800, lambda n: {"prompt": words(8, n)} | ENDLESS),
        "long prompts": Load(32, lambda n: {"prompt": words(long_tokens, n), "max_tokens": 1}),
        "long contexts": Load(1, lambda n: {"prompt": words(long_tokens, 0), "n": 64} | ENDLESS),
        "scored prompts": Load(
            4, lambda n: {"prompt": words(long_tokens, n), "echo": True, "logprobs": 20}
        ),
        "slow sampling": Load(1, lambda n: {"prompt": "Hi", "n": 128, "typical_p": 0.9} | ENDLESS),
        "slow masks": Load(2, lambda n: {"prompt": "Hi", "n": 64} | slow_mask),
        "slow grammars": Load(6, lambda n: {"prompt": "Hi", "regex": "a?" * 36_000 + str(n)}),
        "too long": Load(8, lambda n: {"prompt": megabytes[: 2**19]}),
        "tokenizing": Load(3, lambda n: {"prompt": megabytes}, "/v1/tokenize"),
        "detokenizing": Load(3, lambda n: {"tokens": ids}, "/v1/detokenize"),
        "many turns": Load(8, lambda n: {"messages": turns}, "/v1/tokenize"),
        "embeddings": Load(16, lambda n: {"input": [words(50, n)] * 512}, "/v1/embeddings"),
    }


@contextmanager
def applied(load, url, key):
    """Keeps the load up during this block. Gives a count of the statuses that it gets."""
    statuses, stop, numbers = Counter(), threading.Event(), itertools.count()

    async def keep_asking(session):
        while True:
            data = json.dumps(load.body(next(numbers)), separators=(",", ":")).encode()
            with suppress(aiohttp.ClientError):
                async with session.post(url + load.path, data=data) as response:
                    statuses[response.status] += 1
                    async for _ in response.content.iter_any():
                        pass
                if response.status == 200:
                    continue
            await asyncio.sleep(1)

    async def run():
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"authorization": f"Bearer {key}"},
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            tasks = [asyncio.create_task(keep_asking(session)) for _ in range(load.at_once)]
            await asyncio.to_thread(stop.wait)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    thread = threading.Thread(target=asyncio.run, args=(run(),))
    thread.start()
    try:
        yield statuses
    finally:
        stop.set()
        thread.join()
