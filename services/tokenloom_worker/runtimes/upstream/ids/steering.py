"""Holds an outside engine to a grammar, a reasoning budget and min_tokens, by checking each token.

An engine's own grammar starts again with each request, so it could not continue an answer. Instead
the engine runs freely until it draws a token that is not allowed. That token is dropped, and drawn
again from among the allowed ones, which gives each the same chance as a mask on the logits would.
"""

import asyncio
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.engine.sequence import Guide, GuideError

_MAX_LISTED = 1000  # vLLM takes 1,024 allowed tokens
_MAX_BANS = 3  # where too many tokens are allowed to list them, this many are banned one by one
_MAX_REJECTIONS = 8
_MAX_STEERED = 16  # tokens in a row, after which the engine runs freely again

Mask = NDArray[np.uint8] | None


class Constraint(NamedTuple):
    """Applies to the next token only."""

    allowed: list[int]
    banned: list[int]


class Steering:
    def __init__(self, guide: Guide | None, vocab_size: int) -> None:
        self.rejected: list[int] = []  # at this position
        self._guide = guide
        self._vocab_size = vocab_size
        self._mask: asyncio.Future[Mask] | None = None
        self._steered = 0

    async def constraint(self, too_early: list[int]) -> Constraint | None:
        """None lets the engine run freely. `too_early` are tokens that may not come yet."""
        if len(self.rejected) >= _MAX_REJECTIONS:
            raise GuideError(f"the engine drew {len(self.rejected)} tokens that it was told not to")
        allowed = None
        if (mask := await self._allowed()) is not None:
            bits = np.unpackbits(mask, count=self._vocab_size, bitorder="little")
            allowed = np.setdiff1d(np.flatnonzero(bits), too_early, assume_unique=True)
        few = allowed is not None and len(allowed) <= min(_MAX_LISTED, self._vocab_size // 2)
        if not self.rejected and not (few and self._steered < _MAX_STEERED):
            self._steered = 0
            return None
        self._steered += 1
        if allowed is not None and (few or len(self.rejected) > _MAX_BANS):
            return Constraint(allowed[:_MAX_LISTED].tolist(), [])  # low ids are the common tokens
        return Constraint([], [*self.rejected, *too_early])

    async def admits(self, token_id: int, too_early: list[int]) -> bool:
        """Notes a rejection too. An engine may draw an id beyond the tokenizer's vocabulary."""
        mask, (byte, bit) = await self._allowed(), divmod(token_id, 8)
        fits = token_id < self._vocab_size and token_id not in too_early
        if fits and (mask is None or (byte < len(mask) and mask[byte] >> bit & 1)):
            return True
        self.rejected.append(token_id)
        return False

    def advance(self, token_id: int) -> None:
        """For a token that `admits` has passed."""
        self.rejected, self._mask = [], None
        if self._guide:
            self._guide.advance(token_id)

    async def _allowed(self) -> Mask:
        if not self._guide:
            return None
        # A mask can take long. Its future outlives a cancelled wait, so two threads never share the
        # guide.
        if not self._mask:
            self._mask = asyncio.get_running_loop().run_in_executor(None, self._guide.allowed)
        return await asyncio.shield(self._mask)
