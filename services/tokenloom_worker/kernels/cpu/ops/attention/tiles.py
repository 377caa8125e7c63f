"""Attention's two products, as register tiles over the blocks of a block table.

As in ../../tiles.py, every output is one chain of fused multiply-adds in order, whatever the tile.
Blocks lie anywhere in memory, where no hardware prefetcher finds them. So the tiles of one stretch
prefetch the next, from all its blocks in turn: a core reads several pages faster than one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.cached import CachedHead, cache_format_numbered
from tokenloom_worker.kernels.cpu.formats.tile_ir import emit_prefetch
from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel
from tokenloom_worker.kernels.cpu.ops.attention.heads import Heads, cached_head
from tokenloom_worker.kernels.cpu.ops.attention.spans import STRETCH_BLOCKS, Run
from tokenloom_worker.kernels.cpu.tiles import emit_shape_choice, widest_tile
from tokenloom_worker.kernels.cpu.vector import (
    FLOATS,
    LANES,
    Pointer,
    advance,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

_TILE_ROWS = 6
_UNROLLED = 4
_LINE_BYTES = 64


class Upcoming(NamedTuple):
    """The stretch to prefetch."""

    offsets: Pointer  # of its blocks
    vector: int  # the first to fetch of each: keys have head_dim vectors, and values follow


@kernel
def score(
    heads: Heads, run: Run, queries: Pointer, scores: Pointer, stride: int, upcoming: Upcoming
) -> None:
    """scores[queries, positions] = queries[queries, dim] @ keys, for whole blocks."""
    passes = (run.queries + _TILE_ROWS - 1) // _TILE_ROWS
    first, panels = run.start // LANES, heads.padded_dim // LANES
    block, end = first, (run.end + LANES - 1) // LANES
    while block < end:
        width, row = widest_tile((run.queries + passes - 1) // passes, end - block), 0
        for index in range(passes):
            rows = (run.queries - row) // (passes - index)
            x = advance(queries, row * heads.padded_dim)
            out = advance(scores, row * stride + (block - first) * LANES)
            operands = _operands(heads, run, block, x, heads.padded_dim, out, stride)
            ahead = (upcoming.offsets, upcoming.vector, (block - first) * panels, not index)
            _score_tile(heads.tag, rows, width, (*operands, *ahead))
            row += rows
        block += width


@kernel
def mix(
    heads: Heads, run: Run, weights: Pointer, stride: int, states: Pointer, upcoming: Upcoming
) -> None:
    """states[queries, :padded_dim] += weights[queries, positions] @ values."""
    passes = (run.queries + _TILE_ROWS - 1) // _TILE_ROWS
    panel, panels, floats = 0, heads.padded_dim // LANES, heads.state_floats
    while panel < panels:
        width, row = widest_tile((run.queries + passes - 1) // passes, panels - panel), 0
        for index in range(passes):
            rows = (run.queries - row) // (passes - index)
            x, out = advance(weights, row * stride), advance(states, row * floats + panel * LANES)
            operands = _operands(heads, run, run.start // LANES, x, stride, out, floats)
            ahead = (upcoming.offsets, upcoming.vector, panel * STRETCH_BLOCKS, not index)
            _mix_tile(heads.tag, rows, width, (*operands, *ahead, panel, run.end - run.start))
            row += rows
        panel += width


@kernel
def _operands(
    heads: Heads, run: Run, block: int, x: Pointer, x_stride: int, out: Pointer, out_stride: int
) -> tuple[Any, ...]:
    head = (cached_head(heads, 0, run.kv_head), heads.block_floats, heads.head_dim)
    return (*head, heads.padded_dim, advance(run.table, block), x, x_stride, out, out_stride)


class _Tile:
    def __init__(self, builder: Any, rows: int, width: int, operands: list[Any]) -> None:
        self.builder, self.width = builder, width
        self._head, self._block_floats, self.dim, self._padded_dim = operands[:4]
        self._table, x, x_stride, out, out_stride = operands[4:9]
        self._offsets, self._first_vector, self._groups_done, self._prefetches = operands[9:13]
        self._rows = [self._at(x, x_stride, row) for row in range(rows)]
        self._targets = {
            (row, column): self._at(self._at(out, out_stride, row), x_stride.type(LANES), column)
            for row in range(rows)
            for column in range(width)
        }
        self._sums = {cell: cgutils.alloca_once(builder, FLOATS) for cell in self._targets}

    def head(self, index: Any) -> CachedHead:
        """In the block at this index of the table."""
        builder = self.builder
        block = builder.load(builder.gep(self._table, [index]))
        return self._head_at(builder.mul(block, self._block_floats))

    def steps(self, cache: Any, count: Any) -> Iterator[tuple[Any, Any]]:
        """Emits a loop in groups of LANES steps. Yields the group, and the step within it."""
        builder, number = self.builder, count.type
        groups = builder.udiv(builder.add(count, number(LANES - 1)), number(LANES))
        with cgutils.for_range(builder, groups) as group:
            with builder.if_then(self._prefetches):
                self._prefetch(cache, group.index)
            left = builder.sub(count, builder.mul(group.index, number(LANES)))
            with builder.if_else(builder.icmp_signed(">=", left, number(LANES))) as (whole, short):
                with whole, cgutils.for_range(builder, number(LANES // _UNROLLED)) as loop:
                    first = builder.mul(loop.index, number(_UNROLLED))
                    for step in range(_UNROLLED):
                        yield group.index, builder.add(first, number(step))
                with short, cgutils.for_range(builder, left) as loop:
                    yield group.index, loop.index

    def _prefetch(self, cache: Any, group: Any) -> None:
        """As many vectors as a group of steps reads, in equal parts from the upcoming blocks."""
        builder, number, each = self.builder, group.type, LANES // STRETCH_BLOCKS
        done = builder.add(self._groups_done, builder.mul(group, number(self.width)))
        first = builder.add(self._first_vector, builder.mul(done, number(each)))
        for vector in range(0, self.width * each, _LINE_BYTES // (LANES * cache.value_bytes)):
            for block in range(STRETCH_BLOCKS):
                head = self._head_at(builder.load(builder.gep(self._offsets, [number(block)])))
                emit_prefetch(builder, cache.keys_at(head, builder.add(first, number(vector))))

    def _head_at(self, offset: Any) -> CachedHead:
        start = self.builder.gep(self._head, [offset])
        return CachedHead(self.builder, start, self.dim, self._padded_dim)

    @contextmanager
    def summing(self, from_zero: bool) -> Iterator[None]:
        builder = self.builder
        for cell, target in self._targets.items():
            builder.store(
                FLOATS(None) if from_zero else emit_load(builder, target), self._sums[cell]
            )
        yield
        for cell, target in self._targets.items():
            emit_store(builder, target, builder.load(self._sums[cell]))

    def add_products(self, group: Any, step: Any, columns: list[Any]) -> None:
        builder = self.builder
        index = builder.add(builder.mul(group, group.type(LANES)), step)
        for row, x in enumerate(self._rows):
            factor = emit_splat(builder, builder.load(builder.gep(x, [index])))
            for column, vector in enumerate(columns):
                total = self._sums[row, column]
                builder.store(emit_fma(builder, factor, vector, builder.load(total)), total)

    def _at(self, pointer: Any, count: Any, factor: int) -> Any:
        return self.builder.gep(pointer, [self.builder.mul(count, count.type(factor))])


def _emit_scores(cache: Any, tile: _Tile) -> None:
    """The tile's columns are blocks."""
    heads = [tile.head(tile.dim.type(index)) for index in range(tile.width)]
    with tile.summing(from_zero=True):
        for panel, lane in tile.steps(cache, tile.dim):
            tile.add_products(panel, lane, [cache.emit_keys(head, panel, lane) for head in heads])


def _emit_mixture(cache: Any, tile: _Tile, first_panel: Any, positions: Any) -> None:
    """The tile's columns are panels."""
    panels = [tile.builder.add(first_panel, positions.type(i)) for i in range(tile.width)]
    with tile.summing(from_zero=False):
        for block, slot in tile.steps(cache, positions):
            head = tile.head(block)
            tile.add_products(block, slot, [cache.emit_values(head, p, slot) for p in panels])


def _tile_of(emit_loop: Callable[..., None]) -> Any:
    @intrinsic
    def tile(_: Any, tag: Any, rows: Any, width: Any, operands: Any) -> Any:
        cache = cache_format_numbered(len(tag))

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(builder, args[3])
            for shape in emit_shape_choice(builder, args[1], args[2], _TILE_ROWS):
                emit_loop(cache, _Tile(builder, *shape, values), *values[13:])

        return types.void(tag, types.intp, types.intp, operands), emit

    return tile


_score_tile, _mix_tile = _tile_of(_emit_scores), _tile_of(_emit_mixture)
