"""The cache in the host's memory. Each pool is [blocks, its layers, heads, a head's bytes].

formats/cached.py has a head's layout, and ops/recurrence.py a state's. Sizes are counted in floats
whatever the dtype. Blocks are outermost so that unused ones are untouched pages.
"""

import mmap
from collections import Counter
from contextlib import suppress

import numpy as np

from tokenloom_worker.kernels.cpu.formats.cached import CACHE_FORMATS, cache_tag_of
from tokenloom_worker.kernels.cpu.ops.attention.heads import Heads
from tokenloom_worker.kernels.cpu.ops.recurrence import Slots, State
from tokenloom_worker.kernels.cpu.packing import round_up
from tokenloom_worker.kernels.cpu.vector import LANES
from tokenloom_worker.kernels.interface import CacheShape, HeadsShape
from tokenloom_worker.kv_cache import BLOCK_TOKENS, CacheSpec, LayerGroup, Pool

# Between blocks, so that one head's parts do not all compete for the same sets of a CPU cache.
_GAP_FLOATS = 9 * LANES


class CpuCache:
    def __init__(self, shape: CacheShape) -> None:
        self._blocks = {pool: np.empty((0, 0), np.float32) for pool in Pool}
        # Operations point at these, so a pool can be allocated after they have been recorded.
        self._addresses = {pool: np.zeros(1, np.int64) for pool in Pool}
        self._format = CACHE_FORMATS[shape.dtype]
        value_bytes = self._format.value_bytes
        places, groups = {}, Counter[tuple[int, int | None, Pool]]()
        floats = self._floats = Counter[Pool]()  # in one block
        for index, layer in enumerate(shape.layers):
            if not isinstance(layer, HeadsShape):
                places[index] = Pool.STATE, floats[Pool.STATE]
                floats[Pool.STATE] += layer.key_heads * State.of(layer).floats
            elif layer.cache_of is not None:
                places[index] = places[layer.cache_of]
            else:
                slides = layer.window and layer.window < shape.context
                pool = Pool.WINDOW if slides else Pool.FULL
                own = layer.kv_heads * self._head_floats(layer) + layer.index_values * BLOCK_TOKENS
                places[index] = pool, floats[pool]
                floats[pool] += own
                groups[own * 4 // BLOCK_TOKENS // value_bytes, layer.window, pool] += 1
        self._shape, self._places = shape, places
        kinds = (LayerGroup(n, v, window, pool=pool) for (v, window, pool), n in groups.items())
        self.spec = CacheSpec(
            tuple(kinds), shape.dtype, value_bytes, floats[Pool.STATE], shape.long_after
        )

    def _head_floats(self, layer: HeadsShape) -> int:
        return self._format.head_bytes(layer.head_dim, round_up(layer.head_dim, LANES)) // 4

    def _stride(self, pool: Pool) -> int:
        floats = self._floats[pool]
        return floats + _GAP_FLOATS if floats and pool is not Pool.STATE else floats

    def heads(self, index: int) -> Heads:
        layer, (pool, offset) = self._shape.layers[index], self._places[index]
        assert isinstance(layer, HeadsShape)
        part_positions, softmax_positions = self._format.cuts
        return Heads(
            tag=cache_tag_of(self._shape.dtype),
            query_heads=layer.query_heads,
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
            padded_dim=round_up(layer.head_dim, LANES),
            state_floats=round_up(layer.head_dim, LANES) + 2 * LANES,
            window=layer.window or self._shape.context,
            part_positions=part_positions,
            softmax_positions=softmax_positions,
            in_window_pool=pool is Pool.WINDOW,
            pool=self._addresses[pool],
            block_floats=self._stride(pool),
            head_floats=self._head_floats(layer),
            offset=offset,
        )

    def slots(self, index: int) -> Slots:
        return Slots(self._addresses[Pool.STATE], self._floats[Pool.STATE], self._places[index][1])

    def has(self, pool: Pool, numbers: np.ndarray) -> bool:
        """Whether kernels may be given these blocks' numbers."""
        if not (self._floats[pool] and len(numbers)):
            return True
        return bool(numbers.min() >= 0 and numbers.max() < len(self._blocks[pool]))

    def allocate(self, sizes: dict[Pool, int]) -> None:
        for pool, blocks in sizes.items():
            stride = self._stride(pool)
            # Anonymous pages are backed by memory only once they are written.
            pages = mmap.mmap(-1, max(1, blocks * stride * 4), flags=mmap.MAP_PRIVATE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with suppress(OSError):  # a kernel without huge pages
                    pages.madvise(mmap.MADV_HUGEPAGE)
            padded = np.ndarray((blocks, stride), np.float32, pages)
            self._blocks[pool] = padded[:, : self._floats[pool]]
            self._addresses[pool][0] = self._blocks[pool].ctypes.data

    def export_block(self, block: int, pool: Pool = Pool.FULL) -> bytes:
        return bytes(self._blocks[pool][block].data)

    def import_block(self, block: int, data: bytes, pool: Pool = Pool.FULL) -> None:
        self._blocks[pool][block] = np.frombuffer(data, np.float32)
