"""The operands of one register tile, for the code that emits its loop as LLVM IR."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tokenloom_worker.kernels.cpu.vector import INT32, LANES


class Tile:
    def __init__(self, builder: Any, rows: int, panels: int, operands: Sequence[Any]) -> None:
        x, x_stride, weights, panel_stride, depth, out, out_stride, upcoming, pace = operands
        self.builder = builder
        self.depth = depth
        self.rows = [self.at(x, x_stride, row) for row in range(rows)]
        self.panels = [self.at(weights, panel_stride, panel) for panel in range(panels)]
        self.targets = {
            (row, panel): builder.gep(self.at(out, out_stride, row), [INT32(panel * LANES)])
            for row in range(rows)
            for panel in range(panels)
        }
        self._upcoming = [self.at(upcoming, panel_stride, panel) for panel in range(panels)]
        self._pace = pace

    def at(self, pointer: Any, count: Any, factor: int) -> Any:
        """pointer + count * factor, where the factor is a constant."""
        return self.builder.gep(pointer, [self.builder.mul(count, count.type(factor))])

    def prefetch(self, progress: Any) -> None:
        """Asks for the part of the upcoming weights that is due this far along the depth."""
        for panel in self._upcoming:
            offset = self.builder.mul(progress, self._pace)
            emit_prefetch(self.builder, self.builder.gep(panel, [offset]))


def emit_prefetch(builder: Any, address: Any, locality: int = 3) -> None:
    """LLVM's `locality` is 3 for the first-level cache, and 2 for the second."""
    byte_pointer = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [byte_pointer, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, keep, data = INT32(0), INT32(locality), INT32(1)
    builder.call(function, [builder.bitcast(address, byte_pointer), read, keep, data])
