"""What a sequence's parameters do to one row of logits. The CPU and the GPU share this."""

import hashlib
import struct
from collections import abc
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.engine.sequence import Sequence

_GREEDY_BELOW = 1e-5

Sparse = tuple[NDArray[Any], NDArray[np.float32]]  # ids, and a value for each


@dataclass(slots=True)
class LogitAdjustments:
    """The adjustments apply in the order of these fields."""

    allowed: NDArray[np.uint8] | None = None  # a bit for each token, the lowest first
    bias: Sparse | None = None  # added
    repeated: Sparse | None = None  # divides a positive logit, and multiplies a negative logit
    penalties: Sparse | None = None  # added
    banned: Sparse | None = None  # added, and always -inf
    key: int | None = None  # all the randomness of the draw. None is greedy.

    @property
    def changes_logits(self) -> bool:
        sparse = (self.bias, self.repeated, self.penalties, self.banned)
        return self.allowed is not None or any(sparse)


def adjustments_for(sequence: Sequence, guessed: abc.Sequence[int] = ()) -> LogitAdjustments:
    """For the token after the sequence's own and `guessed`. May raise GuideError."""
    params, adjustments = sequence.params, LogitAdjustments()
    position = sequence.generated + len(guessed)
    if sequence.guide:
        assert not guessed
        adjustments.allowed = sequence.guide.allowed()
    if params.logit_bias:
        adjustments.bias = _sparse(list(params.logit_bias), list(params.logit_bias.values()))
    if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
        history = np.concatenate([sequence.token_ids, np.array(guessed, np.intp)])
        if params.repetition_penalty != 1:
            adjustments.repeated = _sparse(history, params.repetition_penalty)
        if params.presence_penalty or params.frequency_penalty:
            ids, counts = np.unique(history[sequence.prompt_tokens :], return_counts=True)
            adjustments.penalties = _sparse(
                ids, -params.presence_penalty - params.frequency_penalty * counts
            )
    if position < params.min_tokens:
        ending = list(params.ending_ids)
        if _can_go_on(adjustments.allowed, ending):
            adjustments.banned = _sparse(ending, -np.inf)
    if params.temperature >= _GREEDY_BELOW:
        packed = struct.pack("<QQQ", params.seed, params.choice_index, position)
        adjustments.key = int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest())
    return adjustments


def _sparse(ids: Any, values: Any) -> Sparse:
    return np.asarray(ids, np.intp), np.broadcast_to(np.asarray(values, np.float32), len(ids))


def _can_go_on(allowed: NDArray[np.uint8] | None, ending: list[int]) -> bool:
    """False if a grammar allows only tokens that end the answer."""
    if allowed is None:
        return True
    bits = np.unpackbits(allowed, bitorder="little")
    bits[ending] = 0
    return bool(bits.any())
