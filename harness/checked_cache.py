"""A cache with every kind of pool, which fails on reading what a sequence did not put there."""

import zlib

import numpy as np

from tokenloom_worker.batch import BLOCK_TOKENS
from tokenloom_worker.kv_cache import MOST_STATE_DRAFT, CacheSpec, LayerGroup, Pool

# A slot holds a position, the mark there, and the marks of a draft. The rest of it is ballast.
LEAST_STATE_VALUES = 2 + MOST_STATE_DRAFT + 1


def cache_spec(full=True, window=None, state_values=0, long_after=None):
    groups = [LayerGroup(1, 1)] * full + [LayerGroup(1, 1, window, pool=Pool.WINDOW)] * bool(window)
    return CacheSpec(tuple(groups), "uint32", 4, state_values, long_after)


class CheckedCache:
    """In place of keys, values and states it keeps marks: checksums of all tokens up to there."""

    def __init__(self, spec, blocks, window_blocks=0, slots=0):
        self.spec = spec
        sizes = {Pool.FULL: blocks, Pool.WINDOW: window_blocks, Pool.STATE: slots}
        self.pools = {p: np.zeros((n, spec.bytes_in(p) // 4), np.uint32) for p, n in sizes.items()}

    def export_block(self, block, pool=Pool.FULL):
        return self.pools[pool][block].tobytes()

    def import_block(self, block, data, pool=Pool.FULL):
        self.pools[pool][block] = np.frombuffer(data, np.uint32)

    def run(self, chunk):
        """Reads and writes what a network would. Returns the tokens up to the chunk's end."""
        spec, ids = self.spec, [*chunk.sequence.token_ids[: chunk.start], *chunk.token_ids]
        length = max(chunk.end, len(chunk.sequence.token_ids))
        assert chunk.is_long == (length > (spec.long_after or length))
        marks = [1 + chunk.is_long]  # after 0, 1, 2... tokens
        for token_id in ids:
            marks.append(zlib.crc32(token_id.to_bytes(4, "little"), marks[-1]))
        if spec.bytes_in(Pool.FULL):
            self._attend(Pool.FULL, chunk.blocks, 0, chunk, marks)
        if spec.window:
            first = max(0, chunk.start - spec.window + 1)
            self._attend(Pool.WINDOW, chunk.window_blocks, first, chunk, marks)
        if spec.state_values:
            self._recur(chunk, marks)
        return np.array(ids, np.int32)

    def _attend(self, pool, blocks, first, chunk, marks):
        positions, cells = np.arange(first, chunk.end), self.pools[pool].reshape(-1)
        places = np.array(blocks)[positions // BLOCK_TOKENS] * BLOCK_TOKENS
        places += positions % BLOCK_TOKENS
        cells[places[chunk.start - first :]] = marks[chunk.start + 1 :]
        assert cells[places].tolist() == marks[first + 1 :], f"a wrong block in {pool}"

    def _recur(self, chunk, marks):
        slots, start, end = self.pools[Pool.STATE], 0, chunk.end - chunk.drafted
        if chunk.start:
            source = slots[chunk.slots.source]
            start = int(source[0])
            assert 0 <= chunk.start - start <= MOST_STATE_DRAFT, "a state from another position"
            assert source[1 : 2 + chunk.start - start].tolist() == marks[start : chunk.start + 1]
            assert (source[LEAST_STATE_VALUES - 1 :] == source[1]).all(), "a torn state"
        assert chunk.drafted <= MOST_STATE_DRAFT
        positions = [start, *(position for position, _ in chunk.slots.saves)]
        assert positions == sorted(set(positions)) and positions[-1] <= end
        for position, slot in chunk.slots.saves:
            self._write_state(slot, position, marks[position : position + 1])
        self._write_state(chunk.slots.target, end, marks[end:])

    def _write_state(self, slot, position, marks):
        values = self.pools[Pool.STATE][slot]
        values[:] = marks[0]
        values[: 1 + len(marks)] = position, *marks
