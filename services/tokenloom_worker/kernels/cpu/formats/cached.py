"""How the KV cache stores one head of one block, for each --kv-cache-dtype.

Keys come first, as [head_dim, positions]. Values follow, as [padded_dim / LANES, positions, LANES].
So both products read whole vectors, which are widened to float32 as they are read.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.formats import Tag
from tokenloom_worker.kernels.cpu.formats.halves import (
    SHORTS,
    constant,
    emit_from_bfloat16,
    emit_from_float16,
    emit_to_bfloat16,
    emit_to_float16,
)
from tokenloom_worker.kernels.cpu.vector import (
    FLOATS,
    INT32,
    INTS,
    LANES,
    emit_load,
    emit_splat,
)

_INT8, _INT16 = ir.IntType(8), ir.IntType(16)
_ROUNDER = 12582912.0  # adding 1.5 * 2 ** 23 rounds to an integer, and leaves it in the low bits


class CachedHead(NamedTuple):
    """The IR values that locate a head. A panel is LANES of its dimensions."""

    builder: Any
    start: Any  # a pointer of any type
    dim: Any
    padded_dim: Any


class CacheFormat(ABC):
    element: Any  # an IR type
    value_bytes: int
    # The positions in a part of a context, and in a run of its softmax. They are part of the
    # numerics. A short run reads a block's keys and values in one go, and keeps its scores in L1.
    cuts = 512, 128

    def head_bytes(self, dim: int, padded_dim: int) -> int:
        return (dim + padded_dim) * LANES * self.value_bytes

    @abstractmethod
    def _narrow(self, builder: Any, floats: Any) -> Any: ...

    @abstractmethod
    def _widen(self, builder: Any, stored: Any) -> Any: ...

    def keys_at(self, head: CachedHead, index: Any) -> Any:
        """The address of one dimension of every position's key."""
        builder = head.builder
        start = builder.bitcast(head.start, self.element.as_pointer())
        return builder.gep(start, [builder.mul(index, index.type(LANES))])

    def values_at(self, head: CachedHead, panel: Any, slot: Any) -> Any:
        """The address of one panel of one position's value."""
        builder = head.builder
        return self.keys_at(head, builder.add(head.dim, _cell(builder, panel, slot)))

    def emit_keys(self, head: CachedHead, panel: Any, lane: Any) -> Any:
        return self._load(head.builder, self.keys_at(head, _cell(head.builder, panel, lane)))

    def emit_values(self, head: CachedHead, panel: Any, slot: Any) -> Any:
        return self._load(head.builder, self.values_at(head, panel, slot))

    def emit_put_key(self, head: CachedHead, panel: Any, slot: Any, floats: Any) -> None:
        builder, stored = head.builder, self._narrow(head.builder, floats)
        first = builder.mul(panel, panel.type(LANES))
        for lane in range(LANES):
            index = builder.add(first, first.type(lane))
            with builder.if_then(builder.icmp_signed("<", index, head.dim), likely=True):
                target = builder.gep(self.keys_at(head, index), [slot])
                builder.store(builder.extract_element(stored, INT32(lane)), target)

    def emit_put_value(self, head: CachedHead, panel: Any, slot: Any, floats: Any) -> None:
        builder, stored = head.builder, self._narrow(head.builder, floats)
        target = builder.bitcast(self.values_at(head, panel, slot), stored.type.as_pointer())
        builder.store(stored, target, align=2)

    def _load(self, builder: Any, address: Any) -> Any:
        return self._widen(builder, emit_load(builder, address, _vector_of(self.element)))


class Float32(CacheFormat):
    element, value_bytes = ir.FloatType(), 4
    cuts = 2**40, 2**40  # none, so that its bits are those of the releases with no other cache

    def _narrow(self, builder: Any, floats: Any) -> Any:
        return floats

    def _widen(self, builder: Any, stored: Any) -> Any:
        return stored


class Float16(CacheFormat):
    element, value_bytes = _INT16, 2

    def _narrow(self, builder: Any, floats: Any) -> Any:
        return emit_to_float16(builder, floats)

    def _widen(self, builder: Any, stored: Any) -> Any:
        return emit_from_float16(builder, stored)


class BFloat16(CacheFormat):
    element, value_bytes = _INT16, 2

    def _narrow(self, builder: Any, floats: Any) -> Any:
        return emit_to_bfloat16(builder, floats)

    def _widen(self, builder: Any, stored: Any) -> Any:
        return emit_from_bfloat16(builder, stored)


class Int8(CacheFormat):
    """Each panel of a token's key or value has a bfloat16 scale, so a number takes 9 bits.

    The scales follow the values, as [keys and values, panels, positions]. No scale is shared
    between tokens, so what a token stores does not depend on the tokens after it.
    """

    element, value_bytes = _INT8, 1

    def head_bytes(self, dim: int, padded_dim: int) -> int:
        return super().head_bytes(dim, padded_dim) + 2 * padded_dim * 2

    def _narrow(self, builder: Any, floats: Any) -> Any:
        rounded = builder.fadd(floats, constant(FLOATS, _ROUNDER))
        return builder.trunc(builder.bitcast(rounded, INTS), _vector_of(_INT8))

    def _widen(self, builder: Any, stored: Any) -> Any:
        return builder.sitofp(stored, FLOATS)

    def emit_keys(self, head: CachedHead, panel: Any, lane: Any) -> Any:
        builder, address = head.builder, self._scale_at(head, panel, panel.type(0))
        scales = emit_from_bfloat16(builder, emit_load(builder, address, SHORTS))
        return builder.fmul(super().emit_keys(head, panel, lane), scales)

    def emit_values(self, head: CachedHead, panel: Any, slot: Any) -> Any:
        builder = head.builder
        bits = builder.zext(builder.load(self._value_scale_at(head, panel, slot)), INT32)
        scale = builder.bitcast(builder.shl(bits, INT32(16)), ir.FloatType())
        return builder.fmul(super().emit_values(head, panel, slot), emit_splat(builder, scale))

    def emit_put_key(self, head: CachedHead, panel: Any, slot: Any, floats: Any) -> None:
        scaled = self._scaled(head.builder, floats, self._scale_at(head, panel, slot))
        super().emit_put_key(head, panel, slot, scaled)

    def emit_put_value(self, head: CachedHead, panel: Any, slot: Any, floats: Any) -> None:
        scaled = self._scaled(head.builder, floats, self._value_scale_at(head, panel, slot))
        super().emit_put_value(head, panel, slot, scaled)

    def _scale_at(self, head: CachedHead, panel: Any, slot: Any) -> Any:
        builder = head.builder
        scales = self.keys_at(head, builder.add(head.dim, head.padded_dim))
        return builder.gep(
            builder.bitcast(scales, _INT16.as_pointer()), [_cell(builder, panel, slot)]
        )

    def _value_scale_at(self, head: CachedHead, panel: Any, slot: Any) -> Any:
        return head.builder.gep(self._scale_at(head, panel, slot), [head.padded_dim])

    def _scaled(self, builder: Any, floats: Any, scale_address: Any) -> Any:
        """Stores the scale, and returns the floats in units of it."""
        # Compared as integers, so that a NaN is the largest and reaches the scale.
        sizes = builder.and_(builder.bitcast(floats, INTS), constant(INTS, 2**31 - 1))
        kind, name = ir.FunctionType(INT32, [INTS]), f"llvm.vector.reduce.umax.v{LANES}i32"
        largest = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [sizes])
        tops = emit_splat(builder, builder.bitcast(largest, ir.FloatType()))
        # Rounding lowers the scale by under 1 / 256, which keeps the largest code under 127.5.
        # The addition keeps it above zero.
        steps = builder.fdiv(tops, constant(FLOATS, 127.0))
        scales = emit_to_bfloat16(builder, builder.fadd(steps, constant(FLOATS, 2.0**-100)))
        builder.store(builder.extract_element(scales, INT32(0)), scale_address)
        return builder.fdiv(floats, emit_from_bfloat16(builder, scales))


CACHE_FORMATS = {"float32": Float32(), "float16": Float16(), "bfloat16": BFloat16(), "int8": Int8()}


def cache_tag_of(dtype: str) -> Tag:
    return (0,) * (1 + list(CACHE_FORMATS).index(dtype))


def cache_format_numbered(number: int) -> CacheFormat:
    return list(CACHE_FORMATS.values())[number - 1]


def _cell(builder: Any, panel: Any, slot: Any) -> Any:
    return builder.add(builder.mul(panel, panel.type(LANES)), slot)


def _vector_of(element: Any) -> Any:
    return ir.VectorType(element, LANES)
