"""Tokens per second from a worker with default settings, beside what the card's memory allows."""

import asyncio
import random
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from triton.testing import do_bench

from benchmarks.gpu.model import save_unless_there
from benchmarks.gpu.serving import require_batch_invariance, start_workers
from benchmarks.gpu.sizes import Load, Sizes
from benchmarks.mesh import quiet_cluster
from tokenloom import AsyncClient
from tokenloom_worker.kernels.quantize import BLOCK

_MAX_SECONDS = 40  # for a load. A slow worker then gets a figure too
_REPEATED_TOKEN = 100


def measure_speed(folder: Path, sizes: Sizes, int8: bool) -> None:
    save_unless_there(folder, sizes.config(), sizes)
    config, bandwidth = transformers.AutoConfig.from_pretrained(folder), _bandwidth(sizes.device)
    print(f"the memory is read at {bandwidth / 1e9:.0f} GB/s")
    # The first part has checked the 16-bit kernels. This worker checks those for int8 itself.
    flags = ("--quantize", "int8") if int8 else ("--engine", "tuned")
    weight_bytes = 1 + 4 / BLOCK if int8 else sizes.dtype.itemsize
    with quiet_cluster() as cluster:
        started = time.perf_counter()
        _, client = start_workers(cluster, 1, folder, sizes, *flags)
        print(f"a worker starts in {time.perf_counter() - started:.0f} s")
        for seed, load in enumerate(sizes.loads[:1] if int8 else sizes.loads):
            rate = asyncio.run(_tokens_per_second(cluster.addresses, load, config.vocab_size, seed))
            bound = load.streams * bandwidth / bytes_for_a_step(config, load, weight_bytes)
            share = f"{rate / bound:.0%} of the memory bound of {bound:.0f}"
            print(f"{_describe(load)}: {rate:.1f} tokens/s, {share}")
        require_batch_invariance(client)


def bytes_for_a_step(config: Any, load: Load, weight_bytes: float) -> float:
    """What a step of decoding must read: the matrices, and each stream's average context."""
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    layer = heads * config.head_dim + 3 * config.intermediate_size
    weights = config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size)
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    tokens = load.streams * (load.prompt_tokens + load.answer_tokens / 2)
    return weights * weight_bytes + tokens * cached * 2  # the cache has 16 bits


def _bandwidth(device: torch.device) -> float:
    """In bytes per second, over far more memory than any cache holds."""
    if device.type == "cpu":
        values, started = torch.ones(2**24), time.perf_counter()
        values.sum()
        return values.nbytes / (time.perf_counter() - started)
    values = torch.ones(2**30, device=device)
    bandwidth = values.nbytes / do_bench(values.sum, return_mode="median") * 1e3
    del values
    torch.cuda.empty_cache()
    return bandwidth


async def _tokens_per_second(registry: str, load: Load, vocab_size: int, seed: int) -> float:
    rng, received = random.Random(seed), 0
    prompts = [rng.choices(range(vocab_size), k=load.prompt_tokens) for _ in range(load.requests)]
    waiting = enumerate(prompts)
    # Greedy answers of random weights go round in circles, which would flatter speculation.
    options: dict[str, Any] = {"temperature": 1, "ignore_eos": True}
    if load.repeats:
        options["logit_bias"] = {_REPEATED_TOKEN: 100}

    async def keep_asking(client: AsyncClient) -> None:
        nonlocal received
        for own_seed, prompt in waiting:
            answer = client.complete(
                prompt, max_tokens=load.answer_tokens, seed=own_seed, **options
            )
            async for delta in await answer:
                received += len(delta.token_ids)

    async with AsyncClient(registry) as client:
        for prompt in prompts if load.cached else [[0]]:  # which also connects
            await (await client.complete(prompt, max_tokens=2, seed=0, **options)).result()
        started = time.perf_counter()
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_SECONDS), asyncio.TaskGroup() as streams:
                for _ in range(load.streams):
                    streams.create_task(keep_asking(client))
        return received / (time.perf_counter() - started)


def _describe(load: Load) -> str:
    streams = f"{load.streams} stream{'s' * (load.streams > 1)}"
    prompt = f"{load.prompt_tokens} {'cached ' * load.cached}tokens in"
    return f"{streams}, {prompt} and {load.answer_tokens} {'predictable ' * load.repeats}out"
