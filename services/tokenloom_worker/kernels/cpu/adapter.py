"""Lays one adapter out for ops/low_rank.py.

Torch is not used: on a thread other than the engine's, it would start a second team of threads.
"""

from collections.abc import Mapping

import numpy as np

from tokenloom_worker.checkpoint.lora.files import Factor, Pair
from tokenloom_worker.kernels.cpu.ops.low_rank import ENTRY, Width
from tokenloom_worker.kernels.cpu.packing import round_up
from tokenloom_worker.kernels.cpu.vector import LANES
from tokenloom_worker.resources import own_mapping

_WIDTHS = {"F32": Width.FLOAT32, "BF16": Width.BFLOAT16, "F16": Width.FLOAT16}
_CACHE_LINE_BYTES = 64


class PackedAdapter:
    """One mapping, which returns to the system with the last reference to this object."""

    def __init__(self, pairs: Mapping[int, Pair], targets: int) -> None:
        """`pairs` are by their targets' numbers. The parts of a fused matrix share their `a`."""
        self.rank = max(len(pair.a.bits) for pair in pairs.values())
        self._used = round_up(targets * ENTRY.itemsize, _CACHE_LINE_BYTES)
        firsts = {id(pair.a): pair.a.bits for pair in pairs.values()}
        factors = [*firsts.values(), *(pair.b.bits.T for pair in pairs.values())]
        size = self._used + sum(map(_packed_bytes, factors))
        memory = own_mapping(size)
        self._bytes = np.frombuffer(memory, np.uint8)
        self.address: int = self._bytes.ctypes.data
        table, placed = np.frombuffer(memory, ENTRY, targets), {}
        for number, (a, b, scale) in sorted(pairs.items()):
            if id(a) not in placed:
                placed[id(a)] = self._place(a, is_first=True)
            second = self._place(b, is_first=False)
            widths = _WIDTHS[a.dtype], _WIDTHS[b.dtype]
            table[number] = len(a.bits), placed[id(a)], widths[0], second, widths[1], scale

    def _place(self, factor: Factor, is_first: bool) -> int:
        """Returns its address."""
        bits = factor.bits if is_first else factor.bits.T  # [rank, inputs or outputs]
        runs = np.zeros((len(bits), round_up(bits.shape[1], LANES)), bits.dtype)
        runs[:, : bits.shape[1]] = bits
        runs = runs if is_first else runs.reshape(len(bits), -1, LANES).transpose(1, 0, 2)
        start, self._used = self._used, self._used + _packed_bytes(bits)
        self._bytes[start : start + runs.nbytes].view(bits.dtype).reshape(runs.shape)[:] = runs
        return self.address + start


def _packed_bytes(bits: np.ndarray) -> int:
    return round_up(len(bits) * round_up(bits.shape[1], LANES) * bits.itemsize, _CACHE_LINE_BYTES)
