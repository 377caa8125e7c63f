"""What the scheduler hands to a network for one step, and what a network is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from tokenloom_worker.kv_cache import BLOCK_TOKENS as BLOCK_TOKENS
from tokenloom_worker.kv_cache import KvCache
from tokenloom_worker.prompt_images import PromptImages

# In a chunk, the token that the step before is still sampling. The device fills it in.
PENDING = -1

Floats: TypeAlias = Any  # a float32 NumPy array; the scheduler must not import NumPy


class PromptedIds(list[int]):
    """An input to embed that begins with a prompt, which the encoder reads but does not pool."""

    def __init__(self, ids: Sequence[int], unpooled: int) -> None:
        super().__init__(ids)
        self.unpooled = unpooled


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class History(Protocol):
    """A whole sequence, for networks that cannot use the paged cache."""

    prompt_tokens: int
    state: Any  # the network's own. It is dropped when the sequence gives up its blocks.

    @property
    def token_ids(self) -> Sequence[int]: ...


@dataclass(frozen=True, slots=True)
class StateSlots:
    """Where a chunk's recurrent layers read and write their state. At position 0 nothing is read.

    `target` is left at the position before the chunk's draft, and remembers the draft. The next
    chunk may therefore start anywhere from that position to this chunk's end.
    """

    source: int = 0  # the slot that the chunk before wrote, or a saved state. It is only read
    target: int = 0  # may be `source`
    # (position, slot), in rising order: also save the state after that many tokens. A position
    # lies past that of `source`, and not past that of `target`.
    saves: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Those before `start` are already in the cache."""

    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]  # the cache block of each BLOCK_TOKENS positions, from position 0
    wants_logits: bool  # for its last token
    wants_states: bool = False  # for all of its tokens
    sequence: History | None = None
    wants_all_logits: bool = False
    drafted: int = 0  # its last tokens are guesses, and want logits as the one before them does
    # As `blocks`, for the layers with a window, if the cache has a pool for those. An entry that
    # lies wholly before the first token's window is never read. None: the same numbers as `blocks`.
    window_blocks: Sequence[int] | None = None
    slots: StateSlots = StateSlots()
    is_long: bool = False  # its sequence has more tokens than `CacheSpec.long_after`
    adapter: Any = None  # from the backend's `AdapterLoader`
    images: PromptImages | None = None  # of its whole sequence

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def draft(self) -> Sequence[int]:
        return self.token_ids[len(self.token_ids) - self.drafted :]

    @property
    def logit_rows(self) -> int:
        """For how many of its last tokens logits are computed."""
        return len(self.token_ids) if self.wants_all_logits else self.wants_logits + self.drafted


def logit_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Of a step's tokens laid end to end, those whose logits are wanted."""
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += len(chunk.token_ids)
        rows += range(end - chunk.logit_rows, end)
    return rows


def state_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Of a step's tokens laid end to end, those whose states are wanted."""
    wanted = (chunk.wants_states for chunk in chunks for _ in chunk.token_ids)
    return [row for row, wants in enumerate(wanted) if wants]


class DeviceLostError(Exception):
    """After a CUDA error nothing more can run in this process."""


class ForeignNetwork:
    """Runs a transformers model's own code, which may raise for one input and suit all others.

    An error in any other network is a bug of ours, and ends the engine.
    """

    # If True, a step's chunks share a pass, which may be repeated after an error.
    # If False, each chunk has its own pass, and only one try.
    batches: bool = False


class Network(Protocol):
    @property
    def cache(self) -> KvCache: ...

    def allocate_cache(self, blocks: int, window_blocks: int | None = None, slots: int = 1) -> None:
        """Makes the cache's pools that large, and empty, on every rank.

        By default there are as many window blocks as blocks. A pool that no layer uses is ignored.
        """

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Runs one step. Returns [the chunks' logit_rows, vocabulary], valid until the next."""

    def final_states(self) -> Floats:
        """The last step's output before the head: [tokens of chunks that want states, width]."""


class AdapterLoader(Protocol):
    def load(self, pairs: Mapping[str, Any]) -> Any:
        """Readies a LoRA's pairs of factors for `Chunk.adapter`. Safe to call during a step.

        The memory is freed with the last reference to the result.
        """
