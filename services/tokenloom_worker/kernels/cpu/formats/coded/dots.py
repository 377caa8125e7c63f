"""Sums of products of bytes, in each processor's own instructions.

A vector has LANES words, each of four bytes. Sums are in integers, so all give the same bits.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

from llvmlite import ir
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.jit import target_has
from tokenloom_worker.kernels.cpu.vector import INT32, INTS, LANES

LARGEST_ACTIVATION = 127
_INT8, _INT16 = ir.IntType(8), ir.IntType(16)
_BYTES = ir.VectorType(_INT8, 4 * LANES)


class Dots:
    """Adds up, in each lane, unsigned codes of at most `largest` times signed activations."""

    needs: ClassVar[set[str]] = set()  # features, as LLVM names them
    code_bits = 8  # the most that it takes

    def __init__(self, builder: Any, largest: int) -> None:
        self.builder, self.largest = builder, largest
        self._total = ir.Constant(INTS, None)

    def add(self, codes: Any, x: Any) -> None:
        builder, wide = self.builder, ir.VectorType(INT32, 4 * LANES)
        codes, x = builder.bitcast(codes, _BYTES), builder.bitcast(x, _BYTES)
        products = builder.mul(builder.zext(codes, wide), builder.sext(x, wide))
        for byte in range(4):
            part = _pick(builder, products, products, range(byte, 4 * LANES, 4))
            self._total = builder.add(self._total, part)

    def total(self) -> Any:
        return self._total

    @classmethod
    def look_up(cls, builder: Any, table: Sequence[int], codes: Any) -> Any:
        """Replaces each byte, which is below 16, with that entry of the table."""
        codes, found = builder.bitcast(codes, _BYTES), ir.Constant(_BYTES, None)
        for code, entry in enumerate(table):
            same = builder.icmp_unsigned("==", codes, ir.Constant(_BYTES, [code] * _BYTES.count))
            found = builder.select(same, ir.Constant(_BYTES, [entry] * _BYTES.count), found)
        return builder.bitcast(found, INTS)


class _Native(Dots):
    register_bits: int
    shuffle: str

    @classmethod
    def look_up(cls, builder: Any, table: Sequence[int], codes: Any) -> Any:
        entries = ir.Constant(_BYTES, [*table] * 4)
        return cls._call(builder, cls.shuffle, _INT8, (_INT8, entries), (_INT8, codes))

    @classmethod
    def _call(cls, builder: Any, name: str, result: Any, *operands: tuple[Any, Any]) -> Any:
        """Once for each register. `result`, and the first of each pair, are types of elements."""

        def register(element: Any) -> Any:
            return ir.VectorType(element, cls.register_bits // element.width)

        signature = ir.FunctionType(register(result), [register(kind) for kind, _ in operands])
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        words, parts = cls.register_bits // 32, []
        whole = [(builder.bitcast(value, INTS), register(kind)) for kind, value in operands]
        for first in range(0, LANES, words):
            lanes = range(first, first + words)
            arguments = [builder.bitcast(_pick(builder, v, v, lanes), kind) for v, kind in whole]
            parts.append(builder.bitcast(builder.call(function, arguments), register(INT32)))
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [_pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        return parts[0]


class Avx2(_Native):
    """Sums pairs in 16 bits for as long as they cannot overflow, and only then widens them."""

    needs: ClassVar[set[str]] = {"avx2"}
    code_bits, register_bits = 7, 256
    shuffle = "llvm.x86.avx2.pshuf.b"
    of_bytes, of_shorts = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"
    _SHORTS = ir.VectorType(_INT16, 2 * LANES)

    def __init__(self, builder: Any, largest: int) -> None:
        super().__init__(builder, largest)
        self._pairs, self._added = ir.Constant(self._SHORTS, None), 0

    def add(self, codes: Any, x: Any) -> None:
        builder = self.builder
        if (self._added + 1) * 2 * self.largest * LARGEST_ACTIVATION >= 2**15:
            self.total()
        pairs = self._call(builder, self.of_bytes, _INT16, (_INT8, codes), (_INT8, x))
        self._pairs = builder.add(self._pairs, builder.bitcast(pairs, self._SHORTS))
        self._added += 1

    def total(self) -> Any:
        ones = ir.Constant(self._SHORTS, [1] * 2 * LANES)
        sums = self._call(
            self.builder, self.of_shorts, INT32, (_INT16, self._pairs), (_INT16, ones)
        )
        self._total = self.builder.add(self._total, sums)
        self._pairs, self._added = ir.Constant(self._SHORTS, None), 0
        return self._total


class Avx512(Avx2):
    needs: ClassVar[set[str]] = {"avx512bw"}
    register_bits = 512
    shuffle = "llvm.x86.avx512.pshuf.b.512"
    of_bytes, of_shorts = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"


class _Fused(_Native):
    """One instruction adds four products to each word."""

    instruction: str
    element = INT32  # of the factors, as the instruction is declared

    def add(self, codes: Any, x: Any) -> None:
        operands = (INT32, self._total), (self.element, codes), (self.element, x)
        self._total = self._call(self.builder, self.instruction, INT32, *operands)


class AvxVnni(_Fused):
    needs: ClassVar[set[str]] = {"avxvnni"}
    register_bits, shuffle, instruction = 256, Avx2.shuffle, "llvm.x86.avx512.vpdpbusd.256"


class Avx512Vnni(_Fused):
    needs: ClassVar[set[str]] = {"avx512bw", "avx512vnni"}
    register_bits, shuffle, instruction = 512, Avx512.shuffle, "llvm.x86.avx512.vpdpbusd.512"


class ArmDots(_Fused):
    needs: ClassVar[set[str]] = {"dotprod"}
    code_bits, register_bits, element = 7, 128, _INT8  # both of its factors are signed
    shuffle, instruction = "llvm.aarch64.neon.tbl1.v16i8", "llvm.aarch64.neon.sdot.v4i32.v16i8"


KINDS = (Avx512Vnni, AvxVnni, Avx512, Avx2, ArmDots, Dots)  # the fastest first


@cache
def usable_kinds() -> list[type[Dots]]:
    return [kind for kind in KINDS if all(map(target_has, kind.needs))]


def _pick(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    mask = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, mask)
