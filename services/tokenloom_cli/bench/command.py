"""Takes the servers through the workloads, in turns."""

import sys
from collections.abc import Callable

import aiohttp
import uvloop
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tokenloom_cli.bench.measure import Run, measure
from tokenloom_cli.bench.report import print_json, print_table
from tokenloom_cli.bench.results import Result, median_rate, summarize
from tokenloom_cli.bench.server import Server, api_root, key_header
from tokenloom_cli.bench.settings import BenchSettings
from tokenloom_cli.bench.workloads import Workload


def bench(urls: list[str], settings: BenchSettings, as_json: bool) -> None:
    with _progress_bar() as progress:
        results = uvloop.run(_measure_all(urls, settings, progress))
    if as_json:
        print_json(results, settings.body_fields())
    else:
        print_table(results)


async def _measure_all(
    urls: list[str], settings: BenchSettings, progress: Progress
) -> list[Result]:
    roots, workloads = dict.fromkeys(map(api_root, urls)), settings.workloads()
    requests = sum(workload.requests for workload in workloads) * settings.runs * len(roots)
    bar = progress.add_task("connecting", total=requests)
    results = []
    async with _session(settings) as http:
        servers = [Server(http, root, settings.body_fields()) for root in roots]
        models = {server: settings.model or await server.first_model() for server in servers}
        for workload in workloads:
            progress.update(bar, description=workload.name)
            results += await _compare(
                models, workload, settings.runs, lambda: progress.advance(bar)
            )
    return results


async def _compare(
    models: dict[Server, str], workload: Workload, turns: int, on_answer: Callable[[], object]
) -> list[Result]:
    runs: dict[Server, list[Run]] = {server: [] for server in models}
    for _ in range(turns):
        prompts = workload.fresh_prompts()
        for server, model in models.items():
            runs[server].append(await measure(server, model, workload, prompts, on_answer))
    *others, last = runs.values()
    baseline = median_rate(workload, last) if others else None
    return [summarize(workload, s.url, model, runs[s], baseline) for s, model in models.items()]


def _session(settings: BenchSettings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # No reuse: llama.cpp drops a connection after a stream, sometimes under the next request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=settings.timeout, sock_read=settings.timeout),
        # gzip would hold events back.
        headers={"Accept-Encoding": "identity", **key_header(settings.api_key)},
    )


def _progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=2,  # drawing takes time from a server on the same machine
    )
