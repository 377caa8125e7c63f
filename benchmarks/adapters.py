"""Sixteen streams on sixteen of 100 adapters, beside the base's `batch` workload.

    python -m benchmarks.adapters [--adapters N] [--runs N] [--only TARGETS-DTYPE ...]

The adapters are random and of rank 16. A worker with no adapters and one with them take turns, so
that the machine's drift affects both alike. Memory is the difference between their resident sets.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import torch
import transformers

from benchmarks.mesh import REAL_WORKER, quiet_cluster, resident_bytes
from harness.adapters import random_lora
from harness.cluster import SMOLLM, eventually
from tokenloom_cli.bench.server import RequestForm, Server, api_root
from tokenloom_cli.bench.workloads import WORKLOADS

BATCH = WORKLOADS["batch"]
FORM = RequestForm(chat=False, ignore_eos=True, usage=True)
TARGETS = {
    "qv": ["q_proj", "v_proj"],  # peft's default
    "all": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}
CASES = [f"{targets}-{dtype}" for targets in TARGETS for dtype in ("float32", "bfloat16")]
MIB = 2**20


async def tokens_per_second(url: str, models: list[str]) -> float:
    """`batch`, with a model for each stream."""
    async with aiohttp.ClientSession() as http:
        server, prompts = Server(http, api_root(url), {"temperature": 0}), BATCH.fresh_prompts()
        waiting = iter(prompts[1:])

        async def keep_asking(model: str) -> None:
            for prompt in waiting:
                await server.ask(model, prompt, BATCH.answer_tokens, FORM)

        started = time.perf_counter()
        await asyncio.gather(*map(keep_asking, models))
        return BATCH.requests * BATCH.answer_tokens / (time.perf_counter() - started)


def compare(case: str, count: int, runs: int, folder: Path) -> None:
    targets, dtype = case.split("-")
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(SMOLLM)
        shapes = transformers.AutoModelForCausalLM.from_config(config)
    names = [f"lora{number}" for number in range(count)]
    options = {"target_modules": TARGETS[targets], "r": 16, "lora_alpha": 32}
    for seed, name in enumerate(names):
        random_lora(folder / name, shapes, seed, getattr(torch, dtype), spread=0.01, **options)
    size = (folder / names[0] / "adapter_model.safetensors").stat().st_size / MIB
    listed = ",".join(f"{name}={folder / name}" for name in names)

    with quiet_cluster() as cluster:
        (plain,) = cluster.workers(1, "--name", "plain", command=REAL_WORKER)
        (worker,) = cluster.workers(1, "--name", "base", "--adapters", listed, command=REAL_WORKER)
        gateway = cluster.gateway()
        eventually(lambda: len(gateway.workers()) == 2)

        def rate(models: list[str]) -> float:
            return asyncio.run(tokens_per_second(gateway.url, models))

        def growth() -> float:
            return (resident_bytes(worker) - resident_bytes(plain)) / MIB

        unused, sixteen = growth(), names[: BATCH.streams]
        # Each gets the same requests, so that their KV caches grow alike. The first round loads.
        rounds = [(rate(["plain"] * BATCH.streams), rate(sixteen)) for _ in range(1 + runs)]
        in_use = growth()
        for model in (model for name in names for model in ("plain", name)):
            gateway.post("/v1/completions", {"model": model, "prompt": "Hi", "max_tokens": 1})
        base, mixed = (statistics.median(rates) for rates in zip(*rounds[1:], strict=True))
        share = statistics.median(mixed / base for base, mixed in rounds[1:])
        print(
            f"{case}: {mixed:.0f} tokens/s against the base's {base:.0f}, {share:.0%} "
            f"({rounds[0][1] / rounds[0][0]:.0%} while they load). Memory grew by {unused:.0f} MiB "
            f"with none used, {in_use:.0f} with sixteen of {16 * size:.0f}, and {growth():.0f} "
            f"after all {count} of {count * size:.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=100)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    if options.adapters < BATCH.streams or options.runs < 1:
        parser.error(f"give at least {BATCH.streams} adapters and one run")
    for case in options.only:
        with tempfile.TemporaryDirectory() as folder:
            compare(case, options.adapters, options.runs, Path(folder))


if __name__ == "__main__":
    main()
