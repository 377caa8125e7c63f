"""An attention layer's heads, and where a row finds them in the cache."""

from typing import NamedTuple

from tokenloom_worker.kernels.cpu.formats import Tag
from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.program import Step
from tokenloom_worker.kernels.cpu.structs import Ints
from tokenloom_worker.kernels.cpu.vector import LANES, Pointer, advance, floats_at
from tokenloom_worker.kv_cache import BLOCK_TOKENS

assert BLOCK_TOKENS == LANES
_SPAN_QUERIES = 24


class Heads(NamedTuple):
    """A layer's shapes, and its place in the cache."""

    tag: Tag  # of the cache's format
    query_heads: int
    kv_heads: int
    head_dim: int
    padded_dim: int
    state_floats: int  # see softmax.py
    window: int
    part_positions: int  # see attend.py
    softmax_positions: int
    in_window_pool: int
    pool: Ints  # [1]: the pool's address
    block_floats: int
    head_floats: int
    offset: int  # of the layer within a block
    images_both_ways: int = 0

    @property
    def span_tokens(self) -> int:
        """How many tokens attend together, so that their queries share each read of the cache."""
        return max(1, _SPAN_QUERIES // (self.query_heads // self.kv_heads))

    def scratch_floats(self, context: int) -> int:
        queries = self.span_tokens * (self.query_heads // self.kv_heads)
        scores = min(context, self.softmax_positions) + 2 * LANES
        return LANES + queries * (self.padded_dim + 2 * self.state_floats + scores)


@kernel
def block_table(heads: Heads, step: Step, row: int) -> Pointer:
    return advance(step.window_blocks if heads.in_window_pool else step.blocks, step.tables[row])


@kernel
def seen_end(heads: Heads, step: Step, row: int) -> int:
    """The first position that the row does not see."""
    end: int = step.image_ends[row] if heads.images_both_ways else step.positions[row] + 1
    return end


@kernel
def cached_head(heads: Heads, block: int, kv_head: int) -> Pointer:
    within_block = heads.offset + kv_head * heads.head_floats
    return advance(floats_at(heads.pool[0]), block * heads.block_floats + within_block)
