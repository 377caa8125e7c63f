"""Attention over keys and values that have been gathered from the cache, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.models.hf.cpu_products import lacks_matmul_for

_MAX_SCORES = 2**25  # in one call, since some kernels materialise the scores


@dataclass(frozen=True)
class Scoring:
    """How one layer turns the products of queries and keys into weights."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # a score for each head, which takes weight and has no value

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


def attend_decoding(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring
) -> Tensor:
    """One token of each sequence. `query` and the result are [sequences, heads, head size].

    Keys and values are [sequences, tokens, kv heads, head size]. `bias` is [sequences, 1, tokens].
    """
    if not scoring.is_plain:  # widening would cost more than the fused kernel loses without it
        query, keys, values, bias = _widened_if_faster(query, keys, values, bias)
    # The heads that share a kv head stand in for its queries, so its keys are read once.
    grouped = query.unflatten(1, (keys.shape[2], -1))
    keys, values, sinks_shape = keys.transpose(1, 2), values.transpose(1, 2), grouped.shape[1:3]
    return _weighted(grouped, keys, values, bias[:, None], scoring, (*sinks_shape, 1)).flatten(1, 2)


def attend_chunk(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring, earlier_keys: int
) -> Tensor:
    """Tokens of one sequence. `bias` is [queries, keys]. Overwrites `keys` and `values`.

    The others and the result are [tokens, heads or kv heads, head size].
    """
    non_finite = _zero_non_finite(keys[earlier_keys:], values[earlier_keys:])[: len(query)]
    query, keys, values, bias = _widened_if_faster(query, keys, values, bias)
    # Each kv head stands in for a sequence: given a mask, `enable_gqa` is not fused on a card.
    grouped = query.transpose(0, 1).unflatten(0, (keys.shape[1], -1))
    kv_heads, group = grouped.shape[:2]
    rows = max(1, _MAX_SCORES // (query.shape[1] * len(keys)))
    keys, values = (p.transpose(0, 1)[:, None].expand(-1, group, -1, -1) for p in (keys, values))
    outputs = [
        _weighted(own, keys, values, own_bias[None, None], scoring, (kv_heads, group, 1, 1))
        for own, own_bias in zip(grouped.split(rows, dim=2), bias.split(rows), strict=True)
    ]
    return torch.cat(outputs, dim=2).flatten(0, 1).transpose(0, 1) + non_finite[:, None, None]


def _zero_non_finite(keys: Tensor, values: Tensor) -> Tensor:
    """Zeroes what is not finite. Returns 0 for each token, but NaN from the first such token on.

    A mask does not hide a NaN from the tokens before it, whose blocks other sequences may share.
    """
    non_finite = (keys * 0).sum(dim=(1, 2)) + (values * 0).sum(dim=(1, 2))
    keys.nan_to_num_(0, 0, 0)
    values.nan_to_num_(0, 0, 0)
    return non_finite.cumsum(dim=0)


def _widened_if_faster(*parts: Tensor) -> Sequence[Tensor]:
    widen = parts[0].is_cpu and lacks_matmul_for(parts[0].dtype)
    return [part.float() for part in parts] if widen else parts


def _weighted(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor,
    scoring: Scoring,
    sinks_shape: tuple[int, ...],
) -> Tensor:
    """Takes what `scaled_dot_product_attention` does. `bias` is -inf where a key is not seen."""
    if scoring.is_plain:
        return functional.scaled_dot_product_attention(
            query, keys, values, bias, scale=scoring.scale
        )
    scores = ((query * scoring.scale) @ keys.mT).float()  # scaled first, or float16 may overflow
    if scoring.softcap is not None:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    scores += bias
    if scoring.sinks is not None:
        column = scoring.sinks.float().view(sinks_shape).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, column], dim=-1)
    return scores.softmax(dim=-1)[..., : keys.shape[2]].to(values.dtype) @ values
