"""Chooses the next token. It keeps no state, so any worker can take over at any position."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.engine.sequence import Rules, Sequence
from tokenloom_worker.kernels.cpu.softmax import softmax_numerators

Floats = NDArray[np.float32]

_GREEDY_BELOW = 1e-5
_SEARCH_STRIDE = 256


def sample(logits: Floats, sequence: Sequence) -> int | None:
    """None if the logits are not finite. May overwrite `logits`. Ties go to the lower id."""
    rules = sequence.rules
    best = int(logits.argmax())  # the first NaN, if there is one
    if not np.isfinite(logits[best]):
        return None
    if sequence.guide:
        sequence.guide.restrict(logits)
    if _adjust(logits, sequence) or sequence.guide:
        best = int(logits.argmax())
    if rules.temperature < _GREEDY_BELOW or not np.isfinite(logits[best]):
        return best
    weights = softmax_numerators(logits, logits[best], rules.temperature)
    point = uniform(rules.seed, rules.choice_index, sequence.generated)
    filtered = 0 < rules.top_k < len(weights) or rules.top_p < 1 or rules.min_p > 0
    if not (filtered or rules.typical_p < 1):
        return _pick(weights, point)
    kept = _filter(weights, rules) if filtered else np.arange(len(weights))
    if rules.typical_p < 1:
        kept = _typical(kept[weights[kept] > 0], logits, weights, rules.typical_p)
    return int(kept[_pick(weights[kept], point)])


def uniform(seed: int, choice_index: int, position: int) -> float:
    """A draw from [0, 1) that depends on its arguments alone."""
    key = struct.pack("<QQQ", seed, choice_index, position)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53


def _adjust(logits: Floats, sequence: Sequence) -> bool:
    """Applies bias, penalties and min_tokens. Returns whether any was in force."""
    rules, adjusted = sequence.rules, False
    if rules.logit_bias:
        logits[list(rules.logit_bias)] += np.fromiter(rules.logit_bias.values(), np.float32)
        adjusted = True
    if rules.repetition_penalty != 1:
        seen, penalty = np.array(sequence.token_ids), rules.repetition_penalty
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        adjusted = True
    if rules.presence_penalty or rules.frequency_penalty:
        ids, counts = np.unique(sequence.token_ids[sequence.prompt_tokens :], return_counts=True)
        logits[ids] -= rules.presence_penalty + rules.frequency_penalty * counts
        adjusted = True
    if sequence.generated < rules.min_tokens:
        ending = list(rules.ending_ids)
        before, logits[ending] = logits[ending], -np.inf
        if sequence.guide and logits.max() == -np.inf:  # a grammar has nothing left to say
            logits[ending] = before
        adjusted = True
    return adjusted


def _filter(weights: Floats, rules: Rules) -> NDArray[np.intp]:
    """The ids, in order, that top_k, top_p and min_p leave. The largest weight is 1.

    Only the weights above a floor are sorted: the whole vocabulary would cost too much.
    """
    top_k = rules.top_k if 0 < rules.top_k < len(weights) else None
    if top_k:
        floor = np.partition(weights, -top_k)[-top_k]
    else:
        total = float(weights.sum())
        # The weights below this add up to less than top_p cuts off.
        floor = min(1.0, max(rules.min_p, (1 - rules.top_p) * total / len(weights)))
    ids = np.flatnonzero(weights >= floor)
    candidates = weights[ids]
    ranked = np.sort(candidates)[::-1][:top_k]
    count = int(np.count_nonzero(ranked >= rules.min_p))
    if rules.top_p < 1:
        running = ranked.cumsum(dtype=np.float64)
        needed = rules.top_p * (running[-1] if top_k else total)
        count = min(count, int(running.searchsorted(needed)) + 1)
    keep = candidates > ranked[count - 1]
    ties = np.flatnonzero(candidates == ranked[count - 1])
    keep[ties[: count - np.count_nonzero(keep)]] = True
    return ids.compress(keep)


def _typical(
    ids: NDArray[np.intp], logits: Floats, weights: Floats, mass: float
) -> NDArray[np.intp]:
    """Surprise is a logit scaled and shifted, so the logits rank it with no logarithm."""
    own_logits, own_weights = logits[ids].astype(np.float64), weights[ids].astype(np.float64)
    total = own_weights.sum()
    distance = np.abs(own_logits - (own_weights * own_logits).sum() / total)
    order = np.argsort(distance, kind="stable")
    count = int(own_weights[order].cumsum().searchsorted(mass * total)) + 1
    return np.sort(ids[order[:count]])


def _pick(weights: Floats, point: float) -> int:
    """The index at which the running sum passes `point` of the total, found stride by stride."""
    stride_sums = np.add.reduceat(weights, np.arange(0, len(weights), _SEARCH_STRIDE))
    stride, point = _locate(stride_sums, point)
    start = stride * _SEARCH_STRIDE
    return start + _locate(weights[start : start + _SEARCH_STRIDE], point)[0]


def _locate(weights: Floats, point: float) -> tuple[int, float]:
    """The index that `point` falls in, never one of weight 0, and how far into it."""
    running = weights.cumsum(dtype=np.float64)
    target = min(point * running[-1], np.nextafter(running[-1], 0))
    index = int(running.searchsorted(target, side="right"))
    before = running[index - 1] if index else 0.0
    return index, float((target - before) / (running[index] - before))
