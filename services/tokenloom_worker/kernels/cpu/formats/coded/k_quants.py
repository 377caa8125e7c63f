"""GGUF's K-quants: blocks of 256, whose spans have small integer multiples of one scale."""

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats.coded import planes
from tokenloom_worker.kernels.cpu.formats.coded.base import (
    EmitScales,
    Repacked,
    bit_fields,
    emit_halves,
    emit_lanes,
    emit_times,
    field,
)
from tokenloom_worker.kernels.cpu.vector import FLOATS, INT32, INTS, LANES

_BYTE = ir.IntType(8)


class Q4_K(Repacked):
    """The header has two float16 units, and then 6-bit multiples: eight scales and eight minima."""

    bits, block_weights, block_bytes = 4, 256, 144

    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
        scales, minima, low = field(blocks, 4, torch.uint8, 12).split(4, dim=2)
        later = (low & 15 | scales >> 6 << 4), (low >> 4 | minima >> 6 << 4)
        multiples = torch.cat([scales & 63, later[0], minima & 63, later[1]], dim=2)
        packed = planes.pack(multiples.view(torch.int32).view(*low.shape[:2], 4, LANES), 6)
        return self._codes(blocks), field(blocks, 0, torch.int16, 2), packed

    def _codes(self, blocks: torch.Tensor) -> torch.Tensor:
        return bit_fields(field(blocks, self.block_bytes - 128, torch.int32, 32), 4, 8)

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


class Q5_K(Q4_K):
    bits, block_bytes = 5, 176

    def _codes(self, blocks: torch.Tensor) -> torch.Tensor:
        return super()._codes(blocks) | bit_fields(field(blocks, 16, torch.int32, 8), 1, 8) << 4


class Q6_K(Repacked):
    """The header has a signed multiple for each span, and then the float16 unit."""

    bits, block_weights, block_bytes, span = 6, 256, 210, 16

    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
        low = bit_fields(field(blocks, 0, torch.int32, 32), 4, 16)
        high = bit_fields(field(blocks, 128, torch.int32, 16), 2, 8)
        return low | high << 4, field(blocks, 192, torch.uint8, 16), field(blocks, 208, torch.int16)

    def emit_header(self, builder: Any, header: Any) -> EmitScales:
        unit = emit_halves(builder, header, 16)

        def scales(span: Any) -> tuple[Any, Any]:
            multiple = builder.sext(emit_lanes(builder, header, span, _BYTE), INTS)
            scale = builder.fmul(builder.sitofp(multiple, FLOATS), unit)
            return scale, emit_times(builder, scale, -32)

        return scales
