"""Attention's two products, as register tiles over the blocks of a block table.

As in tiles.py, every output is one chain of fused multiply-adds in order, whatever the tile.
Blocks lie anywhere in memory, where no hardware prefetcher finds them, so each tile fetches the
blocks that a later tile will read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.cached import CachedHead, cache_format_numbered
from tokenloom_worker.kernels.cpu.formats.tile_ir import emit_prefetch
from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel
from tokenloom_worker.kernels.cpu.ops.heads import Heads, cached_head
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
_BLOCKS_AHEAD = 4


class Run(NamedTuple):
    """Queries that read the same blocks of one KV head."""

    queries: int
    table: Pointer
    kv_head: int
    start: int  # the first block's first position
    end: int  # slots from this position on hold a previous owner's values
    last_block: int  # the table's last index


@kernel
def score(heads: Heads, run: Run, queries: Pointer, scores: Pointer, stride: int) -> None:
    """scores[queries, positions] = queries[queries, dim] @ keys, for whole blocks."""
    passes = (run.queries + _TILE_ROWS - 1) // _TILE_ROWS
    first = run.start // LANES
    block, end = first, (run.end + LANES - 1) // LANES
    while block < end:
        width, row = widest_tile((run.queries + passes - 1) // passes, end - block), 0
        for index in range(passes):
            rows = (run.queries - row) // (passes - index)
            x = advance(queries, row * heads.padded_dim)
            out = advance(scores, row * stride + (block - first) * LANES)
            operands = _operands(heads, run, block, x, heads.padded_dim, out, stride)
            _score_tile(heads.tag, rows, width, operands)
            row += rows
        block += width


@kernel
def mix(heads: Heads, run: Run, weights: Pointer, stride: int, mixed: Pointer, part: range) -> None:
    """mixed[queries, dim] += weights[queries, positions] @ values, for the panels in `part`."""
    passes = (run.queries + _TILE_ROWS - 1) // _TILE_ROWS
    panel, positions = part.start, run.end - run.start
    while panel < part.stop:
        width, row = widest_tile((run.queries + passes - 1) // passes, part.stop - panel), 0
        for index in range(passes):
            rows = (run.queries - row) // (passes - index)
            x = advance(weights, row * stride)
            out = advance(mixed, row * heads.padded_dim + panel * LANES)
            operands = _operands(heads, run, run.start // LANES, x, stride, out, heads.padded_dim)
            _mix_tile(heads.tag, rows, width, (*operands, panel, positions))
            row += rows
        panel += width


@kernel
def _operands(
    heads: Heads, run: Run, block: int, x: Pointer, x_stride: int, out: Pointer, out_stride: int
) -> tuple[Any, ...]:
    head = (cached_head(heads, 0, run.kv_head), heads.block_floats, heads.head_dim)
    table = (advance(run.table, block), run.last_block - block)
    return (*head, heads.padded_dim, *table, x, x_stride, out, out_stride)


class _Tile:
    def __init__(self, builder: Any, rows: int, width: int, operands: list[Any]) -> None:
        self.builder, self.width = builder, width
        self._head, self._block_floats, self.dim, self._padded_dim = operands[:4]
        self._table, self._last_index, x, x_stride, out, out_stride = operands[4:10]
        self._rows = [self._at(x, x_stride, row) for row in range(rows)]
        self._targets = {
            (row, column): self._at(self._at(out, out_stride, row), x_stride.type(LANES), column)
            for row in range(rows)
            for column in range(width)
        }
        self._sums = {cell: cgutils.alloca_once(builder, FLOATS) for cell in self._targets}

    def head(self, index: Any, ahead: int = 0) -> CachedHead:
        """In the block at this index of the table, or in the last block."""
        builder = self.builder
        index = builder.add(index, index.type(ahead))
        index = _emit_min(builder, index, self._last_index)
        offset = builder.mul(builder.load(builder.gep(self._table, [index])), self._block_floats)
        return CachedHead(builder, builder.gep(self._head, [offset]), self.dim, self._padded_dim)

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

    def add_products(self, index: Any, columns: list[Any]) -> None:
        builder = self.builder
        for row, x in enumerate(self._rows):
            factor = emit_splat(builder, builder.load(builder.gep(x, [index])))
            for column, vector in enumerate(columns):
                total = self._sums[row, column]
                builder.store(emit_fma(builder, factor, vector, builder.load(total)), total)

    def _at(self, pointer: Any, count: Any, factor: int) -> Any:
        return self.builder.gep(pointer, [self.builder.mul(count, count.type(factor))])


def _emit_scores(cache: Any, tile: _Tile) -> None:
    """The tile's columns are blocks."""
    builder, indices = tile.builder, [tile.dim.type(index) for index in range(tile.width)]
    heads = [tile.head(index) for index in indices]
    upcoming = [tile.head(index, _BLOCKS_AHEAD) for index in indices]
    with tile.summing(from_zero=True), cgutils.for_range(builder, tile.dim) as loop:
        for head in upcoming:
            emit_prefetch(builder, cache.keys_at(head, loop.index))
        tile.add_products(loop.index, [cache.emit_keys(head, loop.index) for head in heads])


def _emit_mixture(cache: Any, tile: _Tile, first_panel: Any, positions: Any) -> None:
    """The tile's columns are panels."""
    builder, lanes = tile.builder, positions.type(LANES)
    panels = [builder.add(first_panel, lanes.type(index)) for index in range(tile.width)]
    blocks = builder.sdiv(builder.add(positions, lanes.type(LANES - 1)), lanes)
    with tile.summing(from_zero=False), cgutils.for_range(builder, blocks) as block:
        head, upcoming = tile.head(block.index), tile.head(block.index, _BLOCKS_AHEAD)
        start = builder.mul(block.index, lanes)
        slots = _emit_min(builder, builder.sub(positions, start), lanes)
        with cgutils.for_range(builder, slots) as slot:
            for panel in panels:
                emit_prefetch(builder, cache.values_at(upcoming, panel, slot.index))
            columns = [cache.emit_values(head, panel, slot.index) for panel in panels]
            tile.add_products(builder.add(start, slot.index), columns)


def _emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _tile_of(emit_loop: Callable[..., None]) -> Any:
    @intrinsic
    def tile(_: Any, tag: Any, rows: Any, width: Any, operands: Any) -> Any:
        cache = cache_format_numbered(len(tag))

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(builder, args[3])
            for shape in emit_shape_choice(builder, *args[1:3], _TILE_ROWS):
                emit_loop(cache, _Tile(builder, *shape, values), *values[10:])

        return types.void(tag, types.intp, types.intp, operands), emit

    return tile


_score_tile, _mix_tile = _tile_of(_emit_scores), _tile_of(_emit_mixture)
