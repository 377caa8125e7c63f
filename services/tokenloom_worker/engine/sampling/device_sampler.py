"""Queues the sampling of many rows on the GPU. Nothing here waits for a result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton

from tokenloom_worker.engine.sampling.adjustments import LogitAdjustments
from tokenloom_worker.engine.sequence import SamplingParams
from tokenloom_worker.kernels.cuda import sampling
from tokenloom_worker.kernels.cuda.device import Device

_SCORE_COLUMNS = 32  # a token and its alternatives


class Draw(NamedTuple):
    row: int
    params: SamplingParams
    adjustments: LogitAdjustments


class LogprobQuery(NamedTuple):
    row: int
    top: int
    token_id: int = 0
    draw: int = -1  # the index of the draw whose token is scored, or -1 to score token_id


class DeviceSampler:
    def __init__(
        self, device: Device, vocab_size: int, sampled: torch.Tensor, lanes: int = 8192
    ) -> None:
        self._send = device.send
        self._size = vocab_size
        self._sampled = sampled
        self._lanes = min(lanes, triton.next_power_of_2(vocab_size))
        self._options = {"VOCABULARY": vocab_size, "LANES": self._lanes, "num_warps": 16}

    def draw(self, raw: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        if not draws:
            return self._sampled[:0]
        logits = raw[:, : self._size].index_select(0, self._ints([draw.row for draw in draws]))
        raw_tops = logits.amax(dim=1)  # NaN if any is
        self._adjust(logits, [draw.adjustments for draw in draws])
        table = np.zeros((len(draws), 4), np.float32)  # 1 / temperature, top_k, top_p, min_p
        for index, (_, own, adjustments) in enumerate(draws):
            top_k = own.top_k if 0 < own.top_k < self._size else 0
            if adjustments.key is not None and own.typical_p < 1:
                _keep_typical(logits[index], own, top_k or self._size)
                table[index] = (1 / own.temperature, 0, 1, 0)
            elif adjustments.key is not None:
                table[index] = (1 / own.temperature, top_k, own.top_p, own.min_p)
        kth = raw_tops  # the k-th largest logit of each row; never read without a top_k
        if most := int(table[:, 1].max()):
            kth_indexes = self._ints(np.maximum(table[:, 1:2] - 1, 0))
            kth = logits.topk(most, dim=1).values.gather(1, kth_indexes)
        keys = np.array([draw.adjustments.key or 0 for draw in draws], np.uint64).view(np.int64)
        sampling.draw[len(draws),](
            logits,
            raw_tops,
            self._send(table),
            self._send(keys),
            kth,
            self._sampled,
            **self._options,
        )
        return self._sampled[: len(draws)]

    def score(
        self, raw: torch.Tensor, orders: Sequence[LogprobQuery]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids and log-probabilities, with a row for each order. Call this after `draw`."""
        ids = raw.new_empty(len(orders), _SCORE_COLUMNS, dtype=torch.int32)
        logprobs = raw.new_empty(ids.shape)
        if orders:
            assert max(order.top for order in orders) < _SCORE_COLUMNS
            rows, tops, given, draws = map(self._ints, zip(*orders, strict=True))
            token_ids = torch.where(draws < 0, given.int(), self._sampled[draws.clamp_min(0)])
            sampling.score[len(orders),](
                *(raw, rows, token_ids, tops.int(), ids, logprobs, raw.stride(0), _SCORE_COLUMNS),
                **self._options,
            )
        return ids, logprobs

    def _adjust(self, logits: torch.Tensor, adjustments: Sequence[LogitAdjustments]) -> None:
        """Each kind of adjustment takes the same few launches, however many rows have it."""
        if masks := {
            i: own.allowed for i, own in enumerate(adjustments) if own.allowed is not None
        }:
            bits = self._send(np.stack([mask[: -(-self._size // 8)] for mask in masks.values()]))
            grid = (len(masks), triton.cdiv(self._size, self._lanes))
            sampling.restrict[grid](logits, self._ints(list(masks)), bits, **self._options)
        flat = logits.view(-1)
        for kind in ("bias", "repeated", "penalties", "banned"):
            if found := [
                (i, pair) for i, own in enumerate(adjustments) if (pair := getattr(own, kind))
            ]:
                at = self._send(np.concatenate([i * self._size + ids for i, (ids, _) in found]))
                values = self._send(np.concatenate([values for _, (_, values) in found]))
                old = flat[at]
                scaled = kind == "repeated"
                flat[at] = (
                    torch.where(old > 0, old / values, old * values) if scaled else old + values
                )

    def _ints(self, values: object) -> torch.Tensor:
        return self._send(np.array(values, np.int64))


def _keep_typical(logits: torch.Tensor, params: SamplingParams, top_k: int) -> None:
    """Bans what top_k, top_p, min_p and then typical_p leave out. typical_p needs a sort."""
    ranked, ids = (part[:top_k] for part in logits.sort(descending=True, stable=True))
    weights = ((ranked - ranked[0]) / params.temperature).exp()
    weights *= _needed_for(weights, params.top_p) & (weights >= params.min_p)
    mean = (weights * ranked.where(weights > 0, 0)).sum() / weights.sum()
    order = (ranked - mean).abs().argsort(stable=True)
    kept = _needed_for(weights[order], params.typical_p) & (weights[order] > 0)
    logits.fill_(-torch.inf).scatter_(0, ids[order], ranked[order].where(kept, -torch.inf))


def _needed_for(weights: torch.Tensor, share: float) -> torch.Tensor:
    """Whether each weight is needed for the running sum to reach `share` of the total."""
    # The sum is of integers, because a GPU's cumsum of floats is not repeatable.
    whole = (weights * 2**32).long()
    running = whole.cumsum(0)
    return (running - whole).double() < (share * running[-1].double()).clamp_min(1)
