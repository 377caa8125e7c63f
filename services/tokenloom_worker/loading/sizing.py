"""Whether the weights fit in memory, how large the KV cache is, and with it the context."""

import logging
from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker import resources
from tokenloom_worker.batch import BLOCK_TOKENS, blocks_for
from tokenloom_worker.engine.cache.states import SLOTS_PER_SEQUENCE
from tokenloom_worker.kv_cache import CacheSpec, Pool
from tokenloom_worker.resources import GIB

log = logging.getLogger(__name__)

_LOADING_OVERHEAD = 1.2
_UNBOUNDED_DEFAULT = 2048  # for a model that has no limit of its own
_USEFUL_SLOTS = 4  # for each running sequence: its own, a rolling save, and two for its prompt
_TYPICAL_WINDOWS = 4  # the length of sequence for which the pools are balanced


def fits_in_memory(weight_bytes: int) -> bool:
    return weight_bytes * _LOADING_OVERHEAD <= resources.available_memory_bytes()


def check_memory(
    weight_bytes: int, smaller: str = "", reading_bytes: int = 0, why: str = ""
) -> None:
    """`smaller` is an option that would shrink the weights. `why` explains a surprising size.

    `reading_bytes` are the stored tensors that are held at one time beside the loaded weights.
    """
    needed = max(weight_bytes * _LOADING_OVERHEAD, weight_bytes + reading_bytes)
    if needed > resources.available_memory_bytes():
        message = (
            f"too little memory: loading takes {needed / GIB:.3g} GiB{why and f' ({why})'}, "
            f"and {resources.available_memory_bytes() / GIB:.3g} GiB is available"
        )
        option = f"pass {smaller}, " if smaller else ""
        remedy = f"Free some, raise the container's limit, {option}or serve a smaller model."
        raise Fault("weights", message, remedy, SETUP)


def context_length(trained: int | None, wanted: int | None) -> int:
    if trained and wanted and wanted > trained:
        message = f"--max-model-len {wanted} is more than the model's {trained} positions"
        raise Fault("memory", message, "Lower it, or leave it out.", SETUP)
    return wanted or trained or _UNBOUNDED_DEFAULT


class CacheSize(NamedTuple):
    """The size of each pool."""

    blocks: int = 0
    window_blocks: int = 0
    state_slots: int = 0


@dataclass(frozen=True, kw_only=True)
class CacheBudget:
    available_bytes: int
    max_running: int
    step_tokens: int
    wanted_gib: float | None = None  # --kv-cache-gb
    neighbours: int = 1  # workers on this machine
    ranks: int = 1  # each has a cache of the same size
    on_gpu: bool = False  # `available_bytes` is then this worker's share of the card

    def limits(self) -> tuple[int, int]:
        """The bytes that each rank's cache usually gets, and the most that one context may need."""
        available = self.available_bytes
        if self.wanted_gib is None:
            usual = available / max(4, 2 * self.neighbours)
            utmost = available * 0.8 / self.neighbours
            if self.on_gpu:  # the rest is for sampling and activations
                usual = utmost = available * 0.85
        elif (usual := (utmost := self.wanted_gib * GIB)) > available:
            message = (
                f"--kv-cache-gb {self.wanted_gib:g} is more than the "
                f"{available / GIB:.1f} GiB of memory that is available"
            )
            raise Fault("memory", message, "Lower it, or leave it out.", SETUP)
        return int(usual / self.ranks), int(utmost / self.ranks)


def size_cache(
    budget: CacheBudget, spec: CacheSpec, context: int, may_shorten: bool
) -> tuple[CacheSize, int]:
    """The size of each pool, and a context length that fits in them."""
    (usual, utmost), needed = budget.limits(), blocks_for(context)

    def overflows(room: int, context_blocks: int) -> bool:
        return _bytes_of(_divide(room, budget, spec, context_blocks), spec) > utmost

    # To fit a context length that the user chose, give up room for concurrent sequences.
    for room in [usual] if may_shorten else [usual * tenths // 10 for tenths in range(10, -1, -1)]:
        if not overflows(room, needed):
            return _divide(room, budget, spec, needed), context
    fitting = bisect_left(range(1, needed), True, key=partial(overflows, room))
    least = budget.ranks * _bytes_of(_divide(0, budget, spec, needed), spec)
    shortfall = (
        f"a context of {context} tokens needs a KV cache of {least / GIB:.3g} GiB, "
        f"and there is room for {fitting * BLOCK_TOKENS} tokens"
    )
    if not (may_shorten and fitting):
        raise Fault("memory", shortfall, "Lower --max-model-len, or raise --kv-cache-gb.", SETUP)
    if overflows(0, needed):
        log.warning("%s, so that is the context length", shortfall)
    else:
        log.warning(
            "beside the windows or states of many generations, the KV cache has room for %d "
            "tokens, so that is the context length; --max-model-len raises it",
            fitting * BLOCK_TOKENS,
        )
    return _divide(room, budget, spec, fitting), fitting * BLOCK_TOKENS


def _divide(room: int, budget: CacheBudget, spec: CacheSpec, context_blocks: int) -> CacheSize:
    """Shares `room` bytes among the pools, but gives each enough for one sequence."""
    full_bytes, window_bytes, slot_bytes = map(spec.bytes_in, (Pool.FULL, Pool.WINDOW, Pool.STATE))

    def count(affordable: int, least: int, useful_to_each: int) -> int:
        if budget.wanted_gib is None:
            affordable = min(affordable, useful_to_each * budget.max_running)
        return max(least, affordable)

    slots = window_blocks = 0
    if slot_bytes:
        slots = count(room // 2 // slot_bytes, SLOTS_PER_SEQUENCE, _USEFUL_SLOTS)
        room -= slots * slot_bytes
    if spec.window:
        held = min(context_blocks, blocks_for(spec.window - 1) + 1)
        typical = min(context_blocks, _TYPICAL_WINDOWS * held)
        # Sequences of the typical length then fill both pools at once.
        affordable = room * held // (typical * full_bytes + held * window_bytes)
        least = min(context_blocks, held + blocks_for(budget.step_tokens))
        # A prompt passes through the pool, and in a small one evicts every other chat's window.
        window_blocks = count(affordable, least, context_blocks)
        room -= window_blocks * window_bytes
    if not full_bytes:  # full blocks then take no memory, so they must never run out
        return CacheSize(4 * context_blocks * budget.max_running, window_blocks, slots)
    blocks = count(room // full_bytes, context_blocks, context_blocks)
    return CacheSize(blocks, window_blocks, slots)


def _bytes_of(size: CacheSize, spec: CacheSpec) -> int:
    return (
        size.blocks * spec.bytes_in(Pool.FULL)
        + size.window_blocks * spec.bytes_in(Pool.WINDOW)
        + size.state_slots * spec.bytes_in(Pool.STATE)
    )
