"""The one multiply-accumulate loop behind every product with a matrix of weights.

Its right-hand side is a row of panels, in any of formats/. A panel holds LANES columns, so a step
along the depth is one vector. Every output is one chain of fused multiply-adds in depth order.
The shape of the register tile decides only how many chains run at once, never their bits.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats import Tag, format_numbered
from tokenloom_worker.kernels.cpu.formats.tile_ir import Tile
from tokenloom_worker.kernels.cpu.jit import intrinsic, kernel
from tokenloom_worker.kernels.cpu.vector import HAS_AVX512, LANES, Pointer, advance, emit_store

# Vectors that stay in registers beside the operands.
_ACCUMULATORS = 24 if HAS_AVX512 else 6


def emit_shape_choice(
    builder: Any, rows: Any, panels: Any, most_rows: int
) -> Iterator[tuple[int, int]]:
    """Yields each shape of tile, with the builder in the branch that runs for that shape."""
    for shape in itertools.product(range(1, most_rows + 1), (1, 2, 4)):
        if _widest_tile(*shape) == shape[1]:
            pairs = zip((rows, panels), shape, strict=True)
            same = [builder.icmp_signed("==", given, given.type(size)) for given, size in pairs]
            with builder.if_then(builder.and_(*same)):
                yield shape


def _widest_tile(rows: int, panels: int) -> int:
    """Few rows take more panels, to have enough independent chains in flight."""
    if panels >= 4 and rows * 4 <= _ACCUMULATORS:
        return 4
    # Three rows of two panels would leave AVX2 too few registers for the operands.
    return 2 if panels >= 2 and rows * 2 < _ACCUMULATORS else 1


widest_tile = kernel(_widest_tile)


@intrinsic
def _tile(_: Any, tag: Any, rows: Any, panels: Any, operands: Any) -> Any:
    """Runs the unrolled loop for one of the tile shapes."""
    weight_format = format_numbered(len(tag))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[3])
        for shape in emit_shape_choice(builder, args[1], args[2], weight_format.tile_rows):
            weight_format.emit_tile(Tile(builder, *shape, values))

    return types.void(tag, types.intp, types.intp, operands), emit


def _constant_of_format(name: str) -> Any:
    @intrinsic
    def constant(_: Any, tag: Any) -> Any:
        value = getattr(format_numbered(len(tag)), name)
        return types.intp(tag), lambda context, *_: context.get_constant(types.intp, value)

    return constant


most_tile_rows = _constant_of_format("tile_rows")
lookahead = _constant_of_format("lookahead")
short_panel = _constant_of_format("short_panel")


@kernel
def fits_one_tile(tag: Tag, rows: int, panels: int) -> bool:
    """Whether each pass over these rows reads all of these panels side by side."""
    return min(rows, most_tile_rows(tag)) * panels <= _ACCUMULATORS


@kernel
def multiply_add(
    tag: Tag,
    x: Pointer,
    x_stride: int,
    rows: int,
    weights: Pointer,
    panel_stride: int,
    panels: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    upcoming: Pointer,
) -> None:
    """out[rows, panels * LANES] += x[rows, depth] @ weights[panels, depth, LANES].

    `upcoming` is the next call's weights. Each pass over these prefetches an equal part of those,
    so that memory is busy for as long as the arithmetic is.
    """
    passes = (rows + most_tile_rows(tag) - 1) // most_tile_rows(tag)
    pace = (LANES + passes - 1) // passes
    steps = min(depth, panel_stride // LANES) if panel_stride else depth  # vectors in a panel
    row = 0
    for index in range(passes):
        # Tiles are of equal height, since a thin one would wait on latency.
        tile_rows = (rows - row) // (passes - index)
        tile_x, ahead = advance(x, row * x_stride), advance(upcoming, index * pace * steps)
        panel = 0
        while panel < panels:
            tile_panels = widest_tile(tile_rows, panels - panel)
            first, later = (
                advance(weights, panel * panel_stride),
                advance(ahead, panel * panel_stride),
            )
            target = advance(out, row * out_stride + panel * LANES)
            operands = (
                tile_x,
                x_stride,
                first,
                panel_stride,
                depth,
                target,
                out_stride,
                later,
                pace,
            )
            _tile(tag, tile_rows, tile_panels, operands)
            panel += tile_panels
        row += tile_rows


@intrinsic
def weights_at(_: Any, tag: Any, address: Any) -> Any:
    """A pointer to a format's elements."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], context.get_value_type(signature.return_type))

    return types.CPointer(format_numbered(len(tag)).element)(tag, types.intp), emit


@intrinsic
def store_widened(_: Any, tag: Any, out: Any, panel: Any, index: Any) -> Any:
    """Writes one step along a panel's depth to `out`, as LANES floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, args[1], format_numbered(len(tag)).emit_step(builder, *args[2:]))

    return types.void(tag, out, panel, types.intp), emit
