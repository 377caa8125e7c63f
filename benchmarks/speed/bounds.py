"""How near the CPU kernels are to this machine's limits, measured in turn with them."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import transformers

from benchmarks.section import CORES, Setup, Table, figure
from harness.cluster import SMOLLM
from harness.models.checkpoints import tuned
from tokenloom_worker.batch import Chunk
from tokenloom_worker.kernels.cpu.vector import LANES, floats_at, fma, load, splat, sum_lanes

PROMPT_TOKENS = 128
ROUNDS = 20_000_000


@numba.njit(nogil=True)
def read(values: np.ndarray) -> float:
    """Four streams at once, which is as fast as a core can read."""
    p, n, total = floats_at(values.ctypes.data), len(values) // (4 * LANES) * LANES, splat(0.0)
    for i in range(0, n, LANES):
        total = total + ((load(p, i) + load(p, n + i)) + (load(p, 2 * n + i) + load(p, 3 * n + i)))
    return sum_lanes(total)


@numba.njit(nogil=True)
def multiply(seed: np.float32) -> float:
    """Six independent chains of fused multiply-adds, all in registers."""
    k, a, b, c = splat(seed), splat(1.0), splat(2.0), splat(3.0)
    d, e, f = splat(4.0), splat(5.0), splat(6.0)
    for _ in range(ROUNDS):
        a, b, c = fma(k, k, a), fma(k, k, b), fma(k, k, c)
        d, e, f = fma(k, k, d), fma(k, k, e), fma(k, k, f)
    return sum_lanes(a + b + c + d + e + f)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(setup: Setup) -> Table:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM).requires_grad_(False)
    graph, blocks = tuned(model, CORES), range(PROMPT_TOKENS // 16)
    weight_bytes = sum(w.nbytes for w in (*model.model.layers.parameters(), model.lm_head.weight))
    flops = 2 * PROMPT_TOKENS * sum(w.numel() for w in model.model.layers.parameters())
    memory = np.ones((CORES, weight_bytes // 4 // CORES), np.float32)
    pool = ThreadPoolExecutor(CORES)
    works = (
        lambda: graph.forward([Chunk(range(PROMPT_TOKENS), 0, blocks, True)]),
        lambda: list(pool.map(multiply, [np.float32(0.5)] * CORES)),
        lambda: graph.forward([Chunk([5], 100, blocks, True)]),
        lambda: list(pool.map(read, memory)),
    )
    turns = [[seconds(work) for work in works] for _ in range(setup.sized(21, smoke=1))]
    prefill, arithmetic, decode, reading = map(statistics.median, zip(*turns, strict=True))
    peak = CORES * ROUNDS * 6 * LANES * 2 / arithmetic
    return [
        {
            "Kernels for": "One stream, at a context of 100",
            "Tokens/s": figure(1 / decode),
            "Bound": f"Reading the weights, at {weight_bytes / reading / 1e9:.0f} GB/s",
            "Share of the bound": f"{reading / decode:.0%}",
        },
        {
            "Kernels for": f"A prompt of {PROMPT_TOKENS} tokens",
            "Tokens/s": figure(PROMPT_TOKENS / prefill),
            "Bound": f"The matrices' arithmetic, at {peak / 1e9:.0f} GFLOPS in float32",
            "Share of the bound": f"{flops / prefill / peak:.0%}",
        },
    ]
