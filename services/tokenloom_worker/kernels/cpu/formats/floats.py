"""Weights in floating point. A panel is [depth, LANES], and is widened to float32 as it is read."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.base import CpuFormat
from tokenloom_worker.kernels.cpu.formats.halves import SHORTS, emit_from_float16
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


class _Floats(CpuFormat):
    short_panel = 1024 * LANES

    def panel_elements(self, depth: int) -> int:
        return depth * LANES

    def fill(self, panels: torch.Tensor, columns: torch.Tensor) -> None:
        panels.view(len(panels), -1, LANES).copy_(columns.transpose(1, 2))

    def emit_tile(self, tile: Tile) -> None:
        builder = tile.builder
        sums = {
            cell: cgutils.alloca_once_value(builder, emit_load(builder, target))
            for cell, target in tile.targets.items()
        }
        with cgutils.for_range(builder, tile.depth) as loop:
            tile.prefetch(loop.index)
            columns = [self.emit_step(builder, panel, loop.index) for panel in tile.panels]
            for row, x in enumerate(tile.rows):
                factor = emit_splat(builder, builder.load(builder.gep(x, [loop.index])))
                for panel, column in enumerate(columns):
                    total = sums[row, panel]
                    builder.store(emit_fma(builder, factor, column, builder.load(total)), total)
        for cell, target in tile.targets.items():
            emit_store(builder, target, builder.load(sums[cell]))


class Float32(_Floats):
    storage, element = torch.float32, types.float32

    def emit_step(self, builder: Any, panel: Any, index: Any) -> Any:
        return _emit_vector(builder, panel, index, FLOATS)


class Float16(_Floats):
    storage, element = torch.float16, types.uint16  # Numba has no 16-bit floats

    def emit_step(self, builder: Any, panel: Any, index: Any) -> Any:
        return emit_from_float16(builder, _emit_vector(builder, panel, index, SHORTS))


class BFloat16(_Floats):
    """The top half of a float32.

    Columns i and i + 8 share a 32-bit word, so that a shift and a mask widen all sixteen.
    """

    storage, element = torch.bfloat16, types.uint16

    def fill(self, panels: torch.Tensor, columns: torch.Tensor) -> None:
        paired = columns.unflatten(1, (2, LANES // 2)).permute(0, 3, 2, 1)
        panels.view(paired.shape).copy_(paired)

    def emit_step(self, builder: Any, panel: Any, index: Any) -> Any:
        words = ir.VectorType(INT32, LANES // 2)
        pairs = _emit_vector(builder, panel, index, words)
        if HAS_AVX512:  # the words are loaded twice over, and then one byte shuffle does it all
            twice = builder.shuffle_vector(pairs, pairs, ir.Constant(INTS, [*range(8)] * 2))
            bytes_ = builder.bitcast(twice, ir.VectorType(ir.IntType(8), 4 * LANES))
            starts, zero = [4 * lane + 2 * (lane // 8) for lane in range(LANES)], 4 * LANES
            order = [index for start in starts for index in (zero, zero, start, start + 1)]
            mask = ir.Constant(ir.VectorType(INT32, 4 * LANES), order)
            spread = builder.shuffle_vector(bytes_, ir.Constant(bytes_.type, None), mask)
            return builder.bitcast(spread, FLOATS)
        low = builder.shl(pairs, ir.Constant(words, [16] * words.count))
        high = builder.and_(pairs, ir.Constant(words, [-65536] * words.count))
        joined = builder.shuffle_vector(low, high, ir.Constant(INTS, list(range(LANES))))
        return builder.bitcast(joined, FLOATS)


def _emit_vector(builder: Any, panel: Any, index: Any, kind: Any) -> Any:
    return emit_load(builder, builder.gep(panel, [builder.mul(index, index.type(LANES))]), kind)
