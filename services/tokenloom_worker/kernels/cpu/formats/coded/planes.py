"""Codes of 4 to 8 bits, packed with no gaps so that masks and shifts unpack whole vectors.

A stored vector's bytes hold one vector of codes in their low bits. The high bits of several
stored vectors together make up a further one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from tokenloom_worker.kernels.cpu.vector import INT32, INTS, LANES, emit_load

VECTOR_BYTES = 4 * LANES


class _Piece(NamedTuple):
    stored: int  # which vector
    shift: int  # to the right, which puts the bits in their place in the code
    mask: int  # of a word, after the shift


def _pieces(bits: int, count: int) -> Iterator[list[_Piece]]:
    """Of each of `count` vectors of codes."""
    pending: list[_Piece] = []
    filled = 0
    for stored in range(count * bits // 8):
        yield [_Piece(stored, 0, _mask(bits, 0))]
        used = bits
        while used < 8:
            taken = min(8 - used, bits - filled)
            pending.append(_Piece(stored, used - filled, _mask(taken, filled)))
            used, filled = used + taken, filled + taken
            if filled == bits:
                yield pending
                pending, filled = [], 0


def _mask(bits: int, shift: int) -> int:
    return int.from_bytes(bytes([(1 << bits) - 1 << shift] * 4), signed=True)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Words of four codes, [..., count, LANES], become [..., count * bits / 8, LANES]."""
    # The pattern repeats every eight vectors, so all runs are packed at once.
    runs = torch.unflatten(codes, -2, (-1, count := min(8, codes.shape[-2])))
    stored = runs.new_zeros(*runs.shape[:-2], count * bits // 8, LANES)
    for vector, pieces in zip(runs.unbind(-2), _pieces(bits, count), strict=True):
        for piece in pieces:
            stored[..., piece.stored, :].bitwise_or_((vector & piece.mask) << piece.shift)
    return stored.flatten(-3, -2)


def emit_unpack(builder: Any, start: Any, bits: int, count: int) -> Iterator[Any]:
    """Each vector of codes is emitted only when it is asked for, which spares registers."""
    loaded: dict[int, Any] = {}
    for pieces in _pieces(bits, count):
        codes = ir.Constant(INTS, None)
        for stored, shift, mask in pieces:
            if stored not in loaded:
                pointer = builder.gep(start, [INT32(stored * VECTOR_BYTES)])
                loaded[stored] = emit_load(builder, pointer, INTS)
            shifted = builder.lshr(loaded[stored], words(shift))
            codes = builder.or_(codes, builder.and_(shifted, words(mask)))
        yield codes


def words(value: int) -> Any:
    return ir.Constant(INTS, [value] * LANES)
