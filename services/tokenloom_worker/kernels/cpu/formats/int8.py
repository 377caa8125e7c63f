"""Products of 8-bit weights and 16-bit activations, each with a scale for every BLOCK of depth.

Within a block the sum is in integers, so it is exact in any order. Blocks are then scaled and
added in depth order, which keeps the product batch-invariant. Sixteen bits leave room for the
outliers in activations that eight would clip, and x86 multiplies two pairs of them at once.

A block of a panel is [BLOCK / 2, LANES, 2] weights, then LANES float32 scales.
A block of a row of activations is BLOCK values, then one float32 scale.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.base import CpuFormat, RowForm
from tokenloom_worker.kernels.cpu.formats.tile_ir import Tile
from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel
from tokenloom_worker.kernels.cpu.vector import (
    FLOATS,
    INT32,
    INTS,
    LANES,
    Pointer,
    advance,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    fma,
    if_less,
    lane,
    load,
    splat,
    spread_max,
    sum_lanes,
)
from tokenloom_worker.kernels.quantize import BLOCK, quantize

assert BLOCK * 127 * 32767 < 2**31
PANEL_BLOCK_BYTES = (BLOCK + 4) * LANES
ROW_BLOCK_FLOATS = BLOCK // 2 + 1

_BYTE_PAIRS, _SHORT_PAIRS, _INT_PAIRS = (
    ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (8, 16, 32)
)


class Int8(CpuFormat):
    storage, element = torch.int8, types.int8
    row_form = RowForm.INT16

    def panel_elements(self, depth: int) -> int:
        return -(-depth // BLOCK) * PANEL_BLOCK_BYTES

    def fill(self, panels: torch.Tensor, columns: torch.Tensor) -> None:
        # Both are [panels, blocks, LANES, ...].
        values, scales = (part.transpose(1, 2) for part in quantize(columns))
        pairs = values.unflatten(3, (-1, 2)).transpose(2, 3)
        weights, tail = panels.view(len(panels), -1, PANEL_BLOCK_BYTES).split(BLOCK * LANES, dim=2)
        weights.unflatten(2, pairs.shape[2:]).copy_(pairs)
        tail.view(torch.float32).copy_(scales)

    def emit_tile(self, tile: Tile) -> None:
        builder, constant = tile.builder, tile.depth.type
        blocks = builder.udiv(builder.add(tile.depth, constant(BLOCK - 1)), constant(BLOCK))
        with cgutils.for_range(builder, blocks) as block:
            panels = [tile.at(panel, block.index, PANEL_BLOCK_BYTES) for panel in tile.panels]
            rows = [tile.at(row, block.index, ROW_BLOCK_FLOATS) for row in tile.rows]
            sums = {
                c: cgutils.alloca_once_value(builder, ir.Constant(INTS, None)) for c in tile.targets
            }
            passed = builder.mul(block.index, constant(PANEL_BLOCK_BYTES // LANES))
            tile.prefetch(builder.add(passed, constant(BLOCK)))  # the scales
            with cgutils.for_range(builder, constant(BLOCK // 2)) as pair:
                tile.prefetch(builder.add(passed, builder.mul(pair.index, constant(2))))
                columns = [
                    emit_load(builder, tile.at(panel, pair.index, 2 * LANES), _BYTE_PAIRS)
                    for panel in panels
                ]
                for row, x in enumerate(rows):
                    factors = _emit_pair_splat(builder, builder.gep(x, [pair.index]))
                    for panel, column in enumerate(columns):
                        total, dots = sums[row, panel], _emit_pair_dots(builder, factors, column)
                        builder.store(builder.add(builder.load(total), dots), total)
            for (row, panel), target in tile.targets.items():
                row_scale = emit_splat(
                    builder, builder.load(builder.gep(rows[row], [INT32(BLOCK // 2)]))
                )
                scales = builder.fmul(row_scale, _emit_scales(builder, panels[panel]))
                exact = builder.sitofp(builder.load(sums[row, panel]), FLOATS)
                emit_store(
                    builder, target, emit_fma(builder, exact, scales, emit_load(builder, target))
                )

    def emit_step(self, builder: Any, panel: Any, index: Any) -> Any:
        constant = index.type
        block, within = builder.udiv(index, constant(BLOCK)), builder.urem(index, constant(BLOCK))
        start = builder.gep(panel, [builder.mul(block, constant(PANEL_BLOCK_BYTES))])
        pair = builder.mul(builder.lshr(within, constant(1)), constant(2 * LANES))
        first, second = _emit_halves(
            builder, emit_load(builder, builder.gep(start, [pair]), _BYTE_PAIRS)
        )
        chosen = builder.select(builder.trunc(index, ir.IntType(1)), second, first)
        return builder.fmul(builder.sitofp(chosen, FLOATS), _emit_scales(builder, start))


def _emit_scales(builder: Any, block: Any) -> Any:
    return emit_load(builder, builder.gep(block, [INT32(BLOCK * LANES)]))


def _emit_pair_splat(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(emit_splat(builder, builder.load(pointer)), _SHORT_PAIRS)


def _emit_pair_dots(builder: Any, shorts: Any, bytes_: Any) -> Any:
    """LLVM knows this shape, and makes it one pmaddwd."""
    products = builder.mul(builder.sext(shorts, _INT_PAIRS), builder.sext(bytes_, _INT_PAIRS))
    return builder.add(*_emit_halves(builder, products))


def _emit_halves(builder: Any, pairs: Any) -> list[Any]:
    masks = (ir.Constant(INTS, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return [builder.shuffle_vector(pairs, pairs, mask) for mask in masks]


@kernel
def quantize_row(x: Pointer, width: int, out: Pointer) -> None:
    """`x` is padded with zeros to whole blocks."""
    for block in range((width + BLOCK - 1) // BLOCK):
        values, target = advance(x, block * BLOCK), advance(out, block * ROW_BLOCK_FLOATS)
        largest, poison = splat(1e-30), splat(0.0)
        for index in range(0, BLOCK, LANES):
            value = load(values, index)
            size = if_less(value, splat(0.0), splat(0.0) - value, value)
            largest = if_less(largest, size, size, largest)
            # Integers cannot carry a NaN, so the scale does.
            poison = fma(value, splat(0.0), poison)
        scale = lane(spread_max(largest), 0) / np.float32(32767)
        inverse = splat(np.float32(1) / scale)
        for index in range(0, BLOCK, LANES):
            # Adding 1.5 * 2 ** 23 rounds to an integer, and leaves it in the low bits.
            rounded = fma(load(values, index), inverse, splat(12582912.0))
            _store_low_halves(advance(target, index // 2), rounded)
        target[BLOCK // 2] = scale + sum_lanes(poison)


@intrinsic
def _store_low_halves(_: Any, pointer: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shorts = ir.VectorType(ir.IntType(16), LANES)
        halves = builder.trunc(builder.bitcast(args[1], INTS), shorts)
        builder.store(halves, builder.bitcast(args[0], shorts.as_pointer()), align=4)

    return types.void(pointer, vector), emit
