"""The product that all coded formats share. A weight is code * scale + offset.

Along a span of the depth, which has one scale, the sum is in integers and so exact in any order.
Spans are then scaled and added in depth order, which keeps the product batch-invariant.

A block of a panel is its runs' codes, as planes.py packs them, and then the format's header. A
vector of codes is [LANES outputs, 4 steps of depth].
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.base import CpuFormat, RowForm
from tokenloom_worker.kernels.cpu.formats.coded import planes
from tokenloom_worker.kernels.cpu.formats.coded.dots import usable_kinds
from tokenloom_worker.kernels.cpu.formats.coded.planes import VECTOR_BYTES, words
from tokenloom_worker.kernels.cpu.formats.coded.rows import HALF_SUMS, RUN, RUN_FLOATS, SCALE, SUM
from tokenloom_worker.kernels.cpu.formats.halves import emit_from_float16
from tokenloom_worker.kernels.cpu.formats.tile_ir import Tile
from tokenloom_worker.kernels.cpu.vector import (
    FLOATS,
    HAS_AVX512,
    INT32,
    INTS,
    LANES,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

_RUN_VECTORS = RUN // 4

# Emits the scales and the offsets of a block's span, given its number.
EmitScales = Callable[[Any], tuple[Any, Any]]


class Coded(CpuFormat):
    storage, element = torch.uint8, types.uint8
    row_form = RowForm.INT8
    lookahead, short_panel = 3072, 2**15
    tile_rows = 6 if HAS_AVX512 else 4

    bits: int
    block_weights = RUN
    block_bytes: int  # of one output, its header included
    span = RUN  # or half of that
    table: Sequence[int] = ()  # what the stored codes stand for, if not for themselves

    @abstractmethod
    def emit_header(self, builder: Any, header: Any) -> EmitScales: ...

    def panel_elements(self, depth: int) -> int:
        return -(-depth // self.block_weights) * self.block_bytes * LANES

    def lay_out(self, panels: torch.Tensor, codes: torch.Tensor, *header: torch.Tensor) -> None:
        """Each is [panels, blocks, count, LANES]. The codes are in words of four."""
        parts = [p.view(torch.uint8).flatten(2) for p in (planes.pack(codes, self.bits), *header)]
        torch.cat(parts, dim=2, out=panels.view(len(panels), -1, self.block_bytes * LANES))

    def emit_tile(self, tile: Tile) -> None:
        builder, constant = tile.builder, tile.depth.type
        runs, padded = self.block_weights // RUN, self.block_weights - 1
        blocks = builder.udiv(builder.add(tile.depth, constant(padded)), constant(padded + 1))
        with cgutils.for_range(builder, blocks) as block:
            passed = builder.mul(block.index, constant(self.block_bytes))
            starts = [tile.at(panel, passed, LANES) for panel in tile.panels]
            scales = [self._emit_header_of(builder, start) for start in starts]
            with cgutils.for_range(builder, constant(runs)) as run:
                due = builder.add(
                    passed, builder.mul(run.index, constant(self.block_bytes // runs))
                )
                for step in range(0, -(-self.block_bytes // runs), VECTOR_BYTES // LANES):
                    tile.prefetch(builder.add(due, constant(step)))
                number = builder.add(builder.mul(block.index, constant(runs)), run.index)
                rows = [tile.at(row, number, RUN_FLOATS) for row in tile.rows]
                codes = [self._emit_codes(builder, start, run.index) for start in starts]
                for part in range(spans := RUN // self.span):
                    dots = self._emit_dots(builder, rows, codes, part * self.span // 4)
                    span = builder.add(builder.mul(run.index, constant(spans)), constant(part))
                    sums = SUM if spans == 1 else HALF_SUMS + part
                    _emit_scaled(tile, rows, dots, [of(span) for of in scales], sums)

    def emit_step(self, builder: Any, panel: Any, index: Any) -> Any:
        def digit(unit: int, whole: int) -> Any:
            return builder.udiv(builder.urem(index, index.type(whole)), index.type(unit))

        block = builder.udiv(index, index.type(self.block_weights))
        start = builder.gep(panel, [builder.mul(block, index.type(self.block_bytes * LANES))])
        chosen, *others = self._emit_codes(builder, start, digit(RUN, self.block_weights))
        for number, codes in enumerate(others, 1):
            is_it = builder.icmp_unsigned("==", digit(4, RUN), index.type(number))
            chosen = builder.select(is_it, codes, chosen)
        shift = _emit_words(builder, builder.shl(builder.trunc(digit(1, 4), INT32), INT32(3)))
        code = builder.sitofp(builder.and_(builder.lshr(chosen, shift), words(255)), FLOATS)
        span = digit(self.span, self.block_weights)
        return emit_fma(builder, code, *self._emit_header_of(builder, start)(span))

    def _emit_header_of(self, builder: Any, block: Any) -> EmitScales:
        codes_bytes = self.block_weights * self.bits // 8 * LANES
        return self.emit_header(builder, builder.gep(block, [INT32(codes_bytes)]))

    def _emit_codes(self, builder: Any, block: Any, run: Any) -> Iterator[Any]:
        start = builder.gep(block, [builder.mul(run, run.type(self.bits * VECTOR_BYTES))])
        for codes in planes.emit_unpack(builder, start, self.bits, _RUN_VECTORS):
            yield usable_kinds()[0].look_up(builder, self.table, codes) if self.table else codes

    def _emit_dots(
        self, builder: Any, rows: list[Any], codes: list[Iterator[Any]], first_word: int
    ) -> dict[tuple[int, int], Any]:
        """One span's integer sums, by row and panel."""
        kind = usable_kinds()[0]
        # Codes that are too wide for the processor are multiplied a nibble at a time.
        shifts, mask = ((0,), -1) if self.bits <= kind.code_bits else ((0, 4), 0x0F0F0F0F)
        largest = max(self.table, default=2 ** (self.bits // len(shifts)) - 1)
        cells = [(row, panel) for row in range(len(rows)) for panel in range(len(codes))]
        sums = {(cell, shift): kind(builder, largest) for cell in cells for shift in shifts}
        for word in range(first_word, first_word + self.span // 4):
            # Keeps LLVM from gathering a span's loads at its start, which spills registers.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)
            vectors = [next(of_panel) for of_panel in codes]
            for shift in shifts:
                parts = [builder.and_(builder.lshr(v, words(shift)), words(mask)) for v in vectors]
                for row, panel in cells:
                    x = builder.bitcast(_emit_field(builder, rows[row], word), INTS)
                    sums[(row, panel), shift].add(parts[panel], x)
        totals = dict.fromkeys(cells, words(0))
        for (cell, shift), dots in sums.items():
            totals[cell] = builder.add(totals[cell], builder.shl(dots.total(), words(shift)))
        return totals


class Repacked(Coded):
    """A format that is filled from a checkpoint's own blocks, and takes just as many bytes."""

    @abstractmethod
    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """[panels, LANES, blocks, bytes] gives the codes and the header, for `lay_out`."""

    def fill(self, panels: torch.Tensor, columns: torch.Tensor) -> None:
        self.lay_out(panels, *self.split(columns.unflatten(2, (-1, self.block_bytes))))


def _emit_scaled(
    tile: Tile,
    rows: list[Any],
    dots: dict[tuple[int, int], Any],
    scales: list[tuple[Any, Any]],
    sums_field: int,
) -> None:
    builder = tile.builder
    fields = [[_emit_field(builder, row, field) for field in (SCALE, sums_field)] for row in rows]
    for (row, panel), target in tile.targets.items():
        (scale, offset), (row_scale, row_sum) = scales[panel], fields[row]
        scaled = builder.fmul(builder.sitofp(dots[row, panel], FLOATS), row_scale)
        total = emit_fma(builder, scaled, scale, emit_load(builder, target))
        emit_store(builder, target, emit_fma(builder, row_sum, offset, total))


def _emit_field(builder: Any, row: Any, field: int) -> Any:
    return emit_splat(builder, builder.load(builder.gep(row, [INT32(field)])))


def _emit_words(builder: Any, word: Any) -> Any:
    return builder.bitcast(emit_splat(builder, builder.bitcast(word, ir.FloatType())), INTS)


def emit_lanes(builder: Any, header: Any, start: Any, element: Any) -> Any:
    """A field of a header. `start` counts the bytes of one output that come before it."""
    start = INT32(start) if isinstance(start, int) else start
    pointer = builder.gep(header, [builder.mul(start, start.type(LANES))])
    return emit_load(builder, pointer, ir.VectorType(element, LANES))


def emit_halves(builder: Any, header: Any, start: int) -> Any:
    return emit_from_float16(builder, emit_lanes(builder, header, start, ir.IntType(16)))


def emit_times(builder: Any, vector: Any, factor: float) -> Any:
    return builder.fmul(vector, ir.Constant(FLOATS, [factor] * LANES))


def field(blocks: torch.Tensor, start: int, dtype: torch.dtype, count: int = 1) -> torch.Tensor:
    """From [panels, LANES, blocks, bytes], at any alignment, to [panels, blocks, count, LANES]."""
    own = blocks[..., start : start + count * dtype.itemsize]
    aligned = own.clone(memory_format=torch.contiguous_format).view(dtype)
    return aligned.permute(0, 2, 3, 1).contiguous()


def bit_fields(packed: torch.Tensor, bits: int, run_words: int) -> torch.Tensor:
    """Unpacks [..., words, LANES]. Each run gives the low bits of its bytes, then the next ones."""
    shifts = torch.arange(0, 8, bits, dtype=torch.int32)[:, None, None]
    shifted = torch.unflatten(packed, -2, (-1, 1, run_words)) >> shifts
    return shifted.bitwise_and_(0x01010101 * (2**bits - 1)).flatten(-4, -2)
