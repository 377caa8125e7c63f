"""RoPE, and the write of keys and values to the cache."""

from typing import Any, NamedTuple

from numba import types

from tokenloom_worker.kernels.cpu.formats.cached import CachedHead, cache_format_numbered
from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel
from tokenloom_worker.kernels.cpu.ops.attention.heads import Heads, block_table, cached_head
from tokenloom_worker.kernels.cpu.ops.rows import copy_floats, rms_norm
from tokenloom_worker.kernels.cpu.program import Count, Rows, Step, row_of, task_rows
from tokenloom_worker.kernels.cpu.structs import Floats, Ints
from tokenloom_worker.kernels.cpu.vector import LANES, Pointer, Vector, advance, load, splat, store


class Rotated(NamedTuple):
    qkv: Rows
    heads: Heads
    kv_heads: int  # 0 in a layer that reads another's cache
    rotations: Floats
    pairs: int  # of a head's first values, which are rotated
    query_weights: Floats
    key_weights: Floats
    epsilon: float
    axes: Ints = None  # [pairs]: which of a token's coordinates turns each pair


@kernel
def rotate_and_cache(op: Rotated, step: Step, task: int, scratch: Pointer) -> None:
    heads, dim = op.heads, op.heads.head_dim
    for row in task_rows(task, step.counts[Count.TOKENS.value]):
        qkv, position = row_of(op.qkv, row), step.positions[row]
        cos = advance(op.rotations, step.rotation_rows[row] * 2 * op.pairs)
        if op.axes and step.counts[Count.IMAGE_ROWS.value]:
            cos = advance(scratch, LANES)
            for index in range(2 * op.pairs):
                place = step.coordinates[3 * row + op.axes[index % op.pairs]]
                cos[index] = op.rotations[place * 2 * op.pairs + index]
        for index in range(heads.query_heads + op.kv_heads):
            head = advance(qkv, index * dim)
            if op.query_weights:
                weight = op.query_weights if index < heads.query_heads else op.key_weights
                rms_norm(head, weight, dim, op.epsilon, head)
            rotate(head, cos, op.pairs)

        block, slot = block_table(heads, step, row)[position // LANES], position % LANES
        for kv_head in range(op.kv_heads):
            key = advance(qkv, (heads.query_heads + kv_head) * dim)
            value = advance(key, heads.kv_heads * dim)
            cached = (cached_head(heads, block, kv_head), dim, heads.padded_dim)
            for panel in range(heads.padded_dim // LANES):
                _put_key(heads.tag, cached, panel, slot, _panel(key, panel, dim, scratch))
                _put_value(heads.tag, cached, panel, slot, _panel(value, panel, dim, scratch))


@kernel
def rotate(head: Pointer, cos: Pointer, pairs: int) -> None:
    """The sines follow the cosines."""
    sin = advance(cos, pairs)
    whole = pairs - pairs % LANES
    for i in range(0, whole, LANES):
        lows, highs = load(head, i), load(head, pairs + i)
        store(head, i, lows * load(cos, i) - highs * load(sin, i))
        store(head, pairs + i, highs * load(cos, i) + lows * load(sin, i))
    for i in range(whole, pairs):
        low, high = head[i], head[pairs + i]
        head[i] = low * cos[i] - high * sin[i]
        head[pairs + i] = high * cos[i] + low * sin[i]


@kernel
def _panel(head: Pointer, panel: int, dim: int, scratch: Pointer) -> Vector:
    """Lanes past the head's end are zero, so that the next head has no part in a scale."""
    if (panel + 1) * LANES <= dim:
        return load(head, panel * LANES)
    store(scratch, 0, splat(0.0))
    copy_floats(advance(head, panel * LANES), scratch, dim - panel * LANES)
    return load(scratch, 0)


def _put(method: str) -> Any:
    @intrinsic
    def put(_: Any, tag: Any, head: Any, panel: Any, slot: Any, floats: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            cached = CachedHead(builder, *(builder.extract_value(args[1], i) for i in range(3)))
            getattr(cache_format_numbered(len(tag)), method)(cached, *args[2:])

        return types.void(tag, head, types.intp, types.intp, floats), emit

    return put


_put_key, _put_value = _put("emit_put_key"), _put("emit_put_value")
