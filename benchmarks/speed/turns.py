"""Times servers on the same prompts, in turns, so that the machine's drift affects all alike."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp

from benchmarks.section import Setup
from tokenloom_cli.bench import workloads
from tokenloom_cli.bench.replies import Answer
from tokenloom_cli.bench.server import RequestForm, Server, api_root
from tokenloom_cli.bench.workloads import Workload

WORKLOADS = workloads.WORKLOADS | {
    "long": Workload("long", 1, 2, prompt_tokens=18, answer_tokens=128, shared_tokens=3000),
    "read": Workload("read", 1, 2, prompt_tokens=1509, answer_tokens=4),
}


@dataclass(frozen=True, eq=False)
class Contender:
    url: str
    models: Sequence[str]  # dealt out to the streams
    fields: Mapping[str, Any] = field(default_factory=dict)


def workload_named(name: str, setup: Setup) -> Workload:
    usual = WORKLOADS[name]
    tiny = replace(
        usual,
        requests=usual.streams,
        prompt_tokens=2,
        answer_tokens=3,
        shared_tokens=min(usual.shared_tokens, 20),
    )
    return setup.sized(usual, smoke=tiny)


def speeds(
    workload: Workload, runs: int, contenders: Sequence[Contender], rivals: Sequence[Contender] = ()
) -> dict[Contender, float]:
    """Each one's median speed. Of the `rivals`, only the fastest in the first turn goes on.

    A turn is one request where the workload has one stream, and otherwise a whole run.
    """
    warm_up, *prompts = replace(workload, requests=runs * workload.requests).fresh_prompts()
    seen: dict[Contender, list[float]] = {each: [] for each in (*contenders, *rivals)}
    for each in seen:  # caches any shared prefix, and loads any adapters
        prompt = warm_up if workload.shared_tokens else "Once"
        asyncio.run(ask_all(each, replace(workload, answer_tokens=2), [prompt] * len(each.models)))
    size = 1 if workload.streams == 1 else workload.requests
    for number, start in enumerate(range(0, len(prompts), size)):
        for each in reversed(seen) if number % 2 else seen:
            seen[each].append(_speed(each, workload, prompts[start : start + size]))
        for slower in sorted(seen.keys() & rivals, key=seen.__getitem__)[:-1]:
            del seen[slower]
    for each, values in seen.items():
        print(f"  {workload.name} at {each.url}:", *(f"{v:.3g}" for v in values), flush=True)
    return {each: statistics.median(values) for each, values in seen.items()}


def _speed(contender: Contender, workload: Workload, prompts: list[str]) -> float:
    """Answer tokens a second, or for `read` first tokens a second."""
    time.sleep(0.2)  # the last server's threads spin for a while after their work
    began = time.perf_counter()
    answers = asyncio.run(ask_all(contender, workload, prompts))
    seconds = time.perf_counter() - began
    counts = [answer.completion_tokens for answer in answers]
    assert workload.passage or set(counts) == {workload.answer_tokens}, counts
    if workload.name == "read":
        return 1 / (answers[0].arrivals[0] - answers[0].sent_at)
    return sum(counts) / seconds


async def ask_all(contender: Contender, workload: Workload, prompts: list[str]) -> list[Answer]:
    form = RequestForm(chat=bool(workload.passage), ignore_eos=not workload.passage, usage=True)
    # No reuse: llama.cpp drops a connection after a stream, sometimes under the next request.
    connector, no_limit = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=no_limit) as http:
        server = Server(http, api_root(contender.url), {"temperature": 0, **contender.fields})

        async def keep_asking(model: str, waiting: Iterator[str]) -> list[Answer]:
            return [await server.ask(model, text, workload.answer_tokens, form) for text in waiting]

        models = itertools.islice(itertools.cycle(contender.models), workload.streams)
        streams = map(keep_asking, models, itertools.repeat(iter(prompts)))
        return list(itertools.chain(*await asyncio.gather(*streams)))
