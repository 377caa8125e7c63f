"""A generation as the engine sees it."""

import hashlib
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenloom_worker.batch import BLOCK_TOKENS, Chunk
from tokenloom_worker.engine.drafts import Drafter
from tokenloom_worker.fairness import Owner
from tokenloom_worker.prompt_images import PromptImages


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How tokens are chosen, and when the answer ends. Already validated."""

    max_tokens: int  # with 0, the prompt is only read
    min_tokens: int = 0
    ending_ids: frozenset[int] = frozenset()
    seed: int = 0
    choice_index: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class GuideError(Exception):
    """A guide cannot go on. The message says why."""


class Guide(Protocol):
    """Limits which token comes next. Its state follows from the tokens, so a resume rebuilds it."""

    def allowed(self) -> Any:
        """A bit for each token that may come next, in an array of uint8. None allows all."""

    def advance(self, token_id: int) -> None: ...


class Sequence:
    """Prompt, prefix hit, resume and decoding are one case: tokens that are not yet computed."""

    def __init__(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        *,
        credit: int,
        generated: Iterable[int] = (),
        owner: Owner = Owner(),  # noqa: B008 (a tuple)
        priority: int = 0,
        cache_salt: str = "",
        adapter_id: str = "",
        guide: Guide | None = None,
        top_logprobs: int | None = None,
        first_unscored: int | None = None,
        images: PromptImages | None = None,
    ) -> None:
        self.token_ids = array("i", prompt)
        self.prompt_tokens = len(self.token_ids)
        self.token_ids.extend(generated)
        self.params = params
        self.credit = credit  # tokens that may be generated before the reader grants more
        self.guide = guide
        self.top_logprobs = top_logprobs  # None: no logprobs at all
        # The positions in the prompt whose logprobs are still to be reported.
        first = self.prompt_tokens if first_unscored is None else first_unscored
        self.unscored = range(first, self.prompt_tokens)
        self.drafter: Drafter | None = None
        self.held = False  # paused for a hand-over
        self.images = images
        self.awaits_images = False  # paused until their features come
        self.priority = priority
        self.owner = owner
        self.sampling_seconds = 0.0  # processor time in the last step, a grammar's time included
        # The scheduler's notes.
        self.order = 0  # among equal claims, lower goes first
        self.turn_start = 0  # `generated`, when the sequence last entered the batch
        self.steps_sat_out = self.steps_passed_over = 0
        self.furthest = 0  # the highest `computed` at any preemption
        self.setbacks = 0  # preemptions in a row at which `furthest` did not rise
        self.overtook = False  # it entered the batch past a sequence that lacked blocks
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.last_cached = 0  # what the cache had of it when it arrived, or last left the batch
        self.blocks: list[int] = []
        self.window_blocks: list[int] = []  # as in a Chunk
        self.rolling_save: bytes | None = None  # the digest of a state that its next save replaces
        self.is_long = False
        self.state: Any = None  # what a network without the paged cache keeps instead of blocks
        # For an embedding: the sum of the final states of the first `pooled` tokens.
        self.state_sum: Any = None
        self.pooled = 0
        # For a reranker: the tokens whose logits after the prompt are wanted, instead of an answer.
        self.picked_ids: tuple[int, ...] = ()
        self.adapter_id = adapter_id  # empty for the base
        self.adapter: Any = None  # its weights, for as long as the sequence is in the engine
        # No text holds the byte 0xFF, so no salt can name an adapter's blocks.
        root = b"\xff%b\xff" % adapter_id.encode() if adapter_id else b""
        self._digests = [hashlib.sha256(root + cache_salt.encode()).digest()]

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_tokens

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def skippable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no logits or states."""
        if self.unscored:
            return max(0, self.unscored.start - 1)
        return len(self.token_ids) - 1 if self.state_sum is None else self.pooled

    @property
    def may_run(self) -> bool:
        return self.credit > 0 and not (self.held or self.awaits_images)

    def still_wants(self, chunk: Chunk) -> bool:
        """False if the sequence has left the batch since `chunk` was planned, even briefly."""
        return chunk.blocks is self.blocks

    def become_long(self) -> None:
        """Its rotations change at every position, so its blocks get other names."""
        self.is_long, self.furthest = True, 0
        self._digests = [hashlib.sha256(self._digests[0] + b"long").digest()]

    def digest(self, block_index: int) -> bytes:
        """Names a full block by the adapter, the salt, and every token and image up to its end."""
        for index in range(len(self._digests) - 1, block_index + 1):
            start, end = index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS
            content = self.token_ids[start:end].tobytes()
            if self.images:
                content += self.images.digests(start, end)
            self._digests.append(hashlib.sha256(self._digests[-1] + content).digest())
        return self._digests[block_index + 1]


Plan = list[tuple[Sequence, Chunk]]  # one step
