"""Any transformers model whose attention can be replaced, batched over the paged cache.

A step's chunks go through the model end to end, as one long row. Only attention looks across
tokens, and ours keeps the chunks apart, so nothing is padded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.nn import functional

from tokenloom_worker.batch import (
    BLOCK_TOKENS,
    Chunk,
    Floats,
    ForeignNetwork,
    logit_rows,
    state_rows,
)
from tokenloom_worker.models.hf.caches import TorchCache
from tokenloom_worker.models.hf.torch_step import joined, last_states, torch_step

ATTENTION = "tokenloom_paged"
_QUERY_ROWS = 128  # at a time, which bounds the memory of their scores

# Arguments of attention that hold a tensor and cannot change its result.
_HARMLESS_TENSORS = ("position_ids", "cache_position", "logits_to_keep")


class Paged(ForeignNetwork):
    batches = True

    def __init__(self, model: Any) -> None:
        transformers.AttentionInterface.register(ATTENTION, _attend)
        transformers.AttentionMaskInterface.register(ATTENTION, _Mask.defer)
        model.set_attn_implementation(ATTENTION)
        self._model = model
        self.cache = TorchCache()
        self._states: list[torch.Tensor] = []

    def allocate_cache(self, blocks: int, window_blocks: int | None = None, slots: int = 1) -> None:
        self.cache.allocate(blocks)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        with torch_step(self._model.device):
            step, wanted_states = _Step(chunks, self.cache), state_rows(chunks)
            rows = logit_rows(chunks)
            ids = torch.tensor([[id_ for chunk in chunks for id_ in chunk.token_ids]])
            output = self._model(
                input_ids=ids,
                position_ids=torch.cat([torch.arange(c.start, c.end) for c in chunks])[None],
                attention_mask=torch.ones_like(ids),  # or it would infer packing from the positions
                use_cache=False,
                logits_to_keep=torch.tensor(rows or [0]),
                output_hidden_states=bool(wanted_states),
                paged_step=step,
            )
            if not step.layer or output.logits.shape[1] != max(1, len(rows)):
                raise NotImplementedError("it ignores our attention or logits_to_keep")
            self._states = [last_states(output)[wanted_states]] if wanted_states else []
            return joined([output.logits[0, : len(rows)]])

    def final_states(self) -> Floats:
        return joined(self._states)


@dataclass(eq=False)
class _Mask:
    """The model's own rule for who sees whom, kept so that it can be asked about true positions."""

    allows: Callable[..., torch.Tensor]

    @classmethod
    def defer(cls, *, mask_function: Callable[..., torch.Tensor], **_: Any) -> "_Mask":
        return cls(mask_function)


class _Step:
    def __init__(self, chunks: Sequence[Chunk], cache: TorchCache) -> None:
        self.chunks = chunks
        self.layer = 0
        self._cache = cache
        offsets = torch.arange(BLOCK_TOKENS)
        self._slots = [
            (torch.tensor(c.blocks)[:, None] * BLOCK_TOKENS + offsets).flatten()[: c.end]
            for c in chunks
        ]
        self._new = torch.cat([s[c.start :] for s, c in zip(self._slots, chunks, strict=True)])
        self._views: dict[_Mask, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def store(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes [rows, kv heads, head size] for the next layer, and returns that layer's cache."""
        cached = self._cache.layer(self.layer, keys, values)
        cached[0][self._new], cached[1][self._new] = keys, values
        self.layer += 1
        return cached

    def views(self, mask: _Mask) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each chunk, the slots that any of its tokens sees, and which sees which."""
        if mask not in self._views:
            views, zero = [], torch.tensor(0)
            for chunk, slots in zip(self.chunks, self._slots, strict=True):
                queries, keys = torch.arange(chunk.start, chunk.end), torch.arange(chunk.end)
                allowed = mask.allows(zero, zero, queries[:, None], keys[None])
                allowed = allowed.expand(len(queries), len(keys))
                if allowed.triu(chunk.start + 1).any():
                    raise NotImplementedError("its attention is not causal")
                seen = allowed.any(dim=0)
                views.append((slots[seen], allowed[:, seen]))
            self._views[mask] = views
        return self._views[mask]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _Mask,
    *,
    paged_step: _Step,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, rows, head size]. Returns [1, rows, heads, head size]."""
    for name, other in others.items():
        if torch.is_tensor(other) and name not in _HARMLESS_TENSORS:
            raise NotImplementedError(f"its attention takes {name}")
    cached = paged_step.store(key[0].transpose(0, 1), value[0].transpose(0, 1))
    queries = query[0].split([len(chunk.token_ids) for chunk in paged_step.chunks], dim=1)
    scale, outputs = scaling or query.shape[-1] ** -0.5, []
    for own, (slots, allowed) in zip(queries, paged_step.views(attention_mask), strict=True):
        keys, values = (part.index_select(0, slots).transpose(0, 1).float() for part in cached)
        pieces = zip(own.split(_QUERY_ROWS, dim=1), allowed.split(_QUERY_ROWS), strict=True)
        outputs += [
            _attention(q.float(), keys, values, a, scale, softcap, s_aux) for q, a in pieces
        ]
    return torch.cat(outputs, dim=1).transpose(0, 1)[None].to(query.dtype).contiguous(), None


def _attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    allowed: torch.Tensor,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """All are [heads or kv heads, tokens, head size]."""
    if softcap is None and sinks is None:
        return functional.scaled_dot_product_attention(
            query[None], keys[None], values[None], allowed, scale=scale, enable_gqa=True
        )[0]
    grouped = query.unflatten(0, (len(keys), -1))  # [kv heads, group, tokens, head size]
    scores: torch.Tensor = grouped @ keys[:, None].mT * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~allowed, -torch.inf)
    if sinks is not None:  # a score for each head, which takes weight and has no value
        column = sinks.float().view(len(keys), -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, column], dim=-1)
    return (scores.softmax(dim=-1)[..., : keys.shape[1]] @ values[:, None]).flatten(0, 1)
