"""Formats whose blocks have one scale. checkpoint/quant/encodings.py has the stored layouts."""

from typing import Any

import torch
from llvmlite import ir

from tokenloom_worker.kernels.cpu.formats.coded.base import (
    Coded,
    EmitScales,
    Repacked,
    bit_fields,
    emit_halves,
    emit_lanes,
    emit_times,
    field,
)
from tokenloom_worker.kernels.cpu.formats.coded.planes import words
from tokenloom_worker.kernels.cpu.vector import FLOATS, INTS
from tokenloom_worker.kernels.quantize import quantize_int4

_BYTE = ir.IntType(8)


class Q4_0(Repacked):
    bits, block_bytes = 4, 18

    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return _halves(blocks, 2), field(blocks, 0, torch.int16)

    def emit_header(self, builder: Any, header: Any) -> EmitScales:
        scale = emit_halves(builder, header, 0)
        return lambda _: (scale, emit_times(builder, scale, -(2 ** (self.bits - 1))))


class Q8_0(Q4_0):
    bits, block_bytes = 8, 34

    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return field(blocks ^ 128, 2, torch.int32, 8), field(blocks, 0, torch.int16)


class Mxfp4(Repacked):
    """Twice an E2M1 value is an integer, so the table doubles it and the scale is halved."""

    bits, block_bytes = 4, 17
    table = tuple(12 + sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12))

    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The two smallest exponents give 0, where subnormal scales would be slow.
        return _halves(blocks, 1), field(blocks, 0, torch.uint8).clamp_min(1) - 1

    def emit_header(self, builder: Any, header: Any) -> EmitScales:
        exponent = builder.zext(emit_lanes(builder, header, 0, _BYTE), INTS)
        scale = builder.bitcast(builder.shl(exponent, words(23)), FLOATS)
        return lambda _: (scale, emit_times(builder, scale, -12))


class ZeroPoints(Repacked):
    """AWQ's and GPTQ's: (code - zero) * scale."""

    bits = 4

    def __init__(self, group: int) -> None:
        self.block_weights, self.block_bytes = group, 5 + group // 2

    def split(self, blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return _halves(blocks, 5), field(blocks, 0, torch.float32), field(blocks, 4, torch.uint8)

    def emit_header(self, builder: Any, header: Any) -> EmitScales:
        scale = emit_lanes(builder, header, 0, ir.FloatType())
        zero = builder.zext(emit_lanes(builder, header, 4, _BYTE), INTS)
        return lambda _: (scale, _emit_offset(builder, scale, zero))


class Int4(Coded):
    """Our own, made from floats. One 16-bit word has a block's scale and its zero point."""

    bits, block_bytes = 4, 18

    def fill(self, panels: torch.Tensor, columns: torch.Tensor) -> None:
        codes, scales, zeros = quantize_int4(columns)
        headers = (scales.view(torch.int32) >> 15 | zeros.int()).to(torch.int16)
        header = field(headers[..., None].view(torch.uint8), 0, torch.int16)
        self.lay_out(panels, field(codes, 0, torch.int32, 8), header)

    def emit_header(self, builder: Any, header: Any) -> EmitScales:
        word = builder.zext(emit_lanes(builder, header, 0, ir.IntType(16)), INTS)
        scale = builder.bitcast(builder.shl(builder.and_(word, words(0xFFF0)), words(15)), FLOATS)
        return lambda _: (scale, _emit_offset(builder, scale, builder.and_(word, words(15))))


def _halves(blocks: torch.Tensor, start: int) -> torch.Tensor:
    count = (blocks.shape[-1] - start) // 4
    return bit_fields(field(blocks, start, torch.int32, count), 4, count)


def _emit_offset(builder: Any, scale: Any, zero: Any) -> Any:
    return builder.fneg(builder.fmul(builder.sitofp(zero, FLOATS), scale))
