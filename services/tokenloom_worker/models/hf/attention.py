"""Attention over keys and values that have been gathered from the cache, in plain torch."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from tokenloom_worker.models.hf.cpu_products import lacks_products_of

_MOST_SCORES = 2**25  # at a time, since not every kernel can do without a tensor of them


@dataclass(frozen=True)
class Scoring:
    """How one layer turns the products of queries and keys into weights."""

    scale: float
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # a score for each head, which takes weight and has no value

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sinks is None


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor,
    scoring: Scoring,
) -> torch.Tensor:
    """For many sequences of one query each, or for one sequence.

    The first three and the result are [sequences, tokens, heads or kv heads, head size].
    `bias` is [sequences, queries, keys], and -inf where a query does not see a key.
    """
    decoding = query.shape[1] == 1
    # For decoding, widening would cost more than torch's fused kernel loses without it.
    if query.is_cpu and lacks_products_of(query.dtype) and not (decoding and scoring.is_plain):
        wide = attend(query.float(), keys.float(), values.float(), bias.float(), scoring)
        return wide.to(query.dtype)
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    if decoding:
        return _one_query_each(query[:, 0], keys, values, bias, scoring)[:, None]
    rows = max(1, _MOST_SCORES // (query.shape[2] * keys.shape[2]))
    pieces = zip(query[0].split(rows), bias[0].split(rows), strict=True)
    return torch.cat([_one_sequence(q, keys[0], values[0], b, scoring) for q, b in pieces])[None]


def _one_query_each(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor,
    scoring: Scoring,
) -> torch.Tensor:
    """The heads that share a kv head stand in for its queries, so its keys are read once."""
    grouped = query.unflatten(1, (keys.shape[1], -1))  # [sequences, kv heads, group, head size]
    sinks_shape = (1, *grouped.shape[1:3], 1)
    return _weighted(grouped, keys, values, bias[:, None], scoring, sinks_shape).flatten(1, 2)


def _one_sequence(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor,
    scoring: Scoring,
) -> torch.Tensor:
    """Each kv head stands in for a sequence: given a mask, `enable_gqa` is not fused on a card."""
    grouped = query.transpose(0, 1).unflatten(0, (len(keys), -1))  # [kv heads, group, tokens, size]
    keys, values = (part[:, None].expand(-1, grouped.shape[1], -1, -1) for part in (keys, values))
    output = _weighted(grouped, keys, values, bias[None, None], scoring, (len(keys), -1, 1, 1))
    return output.flatten(0, 1).transpose(0, 1)


def _weighted(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor,
    scoring: Scoring,
    sinks_shape: tuple[int, ...],
) -> torch.Tensor:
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
