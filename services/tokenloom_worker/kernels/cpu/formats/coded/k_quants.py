"""GGUF's K-quants: blocks of 256, whose spans have small integer multiples of one scale."""

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.coded import planes
from tokenloom_worker.kernels.cpu.formats.coded.base import (
    EmitScales,
    Repacked,
    emit_halves,
    emit_lanes,
    emit_times,
    field,
    nibbles,
)
from tokenloom_worker.kernels.cpu.vector import FLOATS, INT32, INTS, LANES

_BYTE = ir.IntType(8)


class Q4_K(Repacked):  # noqa: N801
    """The header has two float16 units, and then 6-bit multiples: eight scales and eight minima."""

    bits, block_weights, block_bytes = 4, 256, 144

    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        scales, minima, low = blocks[..., 4:16].split(4, dim=-1)
        later = (low & 15 | scales >> 6 << 4), (low >> 4 | minima >> 6 << 4)
        multiples = torch.cat([scales & 63, later[0], minima & 63, later[1]], dim=-1)
        # planes.py packs four bytes to a word, and here those are four outputs'.
        by_span = multiples.movedim(1, -1).contiguous().view(torch.int32)
        packed = planes.pack(by_span.view(*by_span.shape[:2], 4, LANES), 6)
        fields = packed.view(torch.uint8).view(*by_span.shape[:2], 12, LANES).movedim(-1, 1)
        return self._codes(blocks), [field(blocks, 0, torch.int16, 2), fields]

    def _codes(self, blocks: torch.Tensor) -> torch.Tensor:
        return nibbles(blocks[..., -128:].unflatten(-1, (4, 32))).flatten(-2)

    def emit_header(self, builder: Any, header: Any) -> EmitScales:
        units = emit_halves(builder, header, 0), builder.fneg(emit_halves(builder, header, 2))
        vectors = cgutils.alloca_once(builder, INTS, 4)
        packed = builder.gep(header, [INT32(4 * LANES)])
        for index, vector in enumerate(planes.emit_unpack(builder, packed, 6, 4)):
            builder.store(vector, builder.gep(vectors, [INT32(index)]))
        multiples = builder.bitcast(vectors, _BYTE.as_pointer())

        def times(unit: Any, index: Any) -> Any:
            multiple = builder.zext(emit_lanes(builder, multiples, index, _BYTE), INTS)
            return builder.fmul(builder.sitofp(multiple, FLOATS), unit)

        return lambda span: (
            times(units[0], span),
            times(units[1], builder.add(span, span.type(8))),
        )


class Q5_K(Q4_K):  # noqa: N801
    bits, block_bytes = 5, 176

    def _codes(self, blocks: torch.Tensor) -> torch.Tensor:
        fifth = blocks[..., None, 16:48] >> torch.arange(8, dtype=torch.uint8)[:, None] & 1
        return super()._codes(blocks) | fifth.flatten(-2) << 4


class Q6_K(Repacked):  # noqa: N801
    """The header has a signed multiple for each span, and then the float16 unit."""

    bits, block_weights, block_bytes, span = 6, 256, 210, 16

    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        low = nibbles(blocks[..., :128].unflatten(-1, (2, 64))).flatten(-2)
        shifts = torch.arange(0, 8, 2, dtype=torch.uint8)[:, None]
        high = blocks[..., 128:192].unflatten(-1, (2, 1, 32)) >> shifts & 3
        return low | high.flatten(-3) << 4, [blocks[..., 192:208], field(blocks, 208, torch.int16)]

    def emit_header(self, builder: Any, header: Any) -> EmitScales:
        unit = emit_halves(builder, header, 16)

        def scales(span: Any) -> tuple[Any, Any]:
            multiple = builder.sext(emit_lanes(builder, header, span, _BYTE), INTS)
            scale = builder.fmul(builder.sitofp(multiple, FLOATS), unit)
            return scale, emit_times(builder, scale, -32)

        return scales
