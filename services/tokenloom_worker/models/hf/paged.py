"""Any transformers model whose attention can be replaced, batched over the paged cache.

A step's chunks go through the model end to end, as one long row. Only attention looks across
tokens, and ours keeps the chunks apart, so nothing else is padded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from tokenloom_worker.batch import Chunk, Floats, ForeignNetwork, logit_rows, state_rows
from tokenloom_worker.models.hf.attention import Scoring, attend_chunk, attend_decoding
from tokenloom_worker.models.hf.buckets import Bucket, Layout, lay_out
from tokenloom_worker.models.hf.caches import CachedLayer, TorchCache
from tokenloom_worker.models.hf.image_inputs import Stretch, position_ids, showing
from tokenloom_worker.models.hf.torch_step import joined, last_states, torch_step

ATTENTION = "tokenloom_paged"

# Keys and values that one call gathers. A CPU should find them still in its caches.
_GATHERED_ON_CPU, _GATHERED_ON_GPU = 2**21, 2**28

# Arguments of attention that hold a tensor and cannot change its result.
_HARMLESS_TENSORS = ("position_ids", "cache_position", "logits_to_keep")


class Paged(ForeignNetwork):
    batches = True

    def __init__(self, model: Any) -> None:
        transformers.AttentionInterface.register(ATTENTION, _attend)
        transformers.AttentionMaskInterface.register(ATTENTION, _Mask.defer)
        model.set_attn_implementation(ATTENTION)
        self._model = model
        self._device: torch.device = model.device
        self.cache = TorchCache()
        self.both_ways_layers: frozenset[int] = frozenset()  # see ImageUse
        self._states: list[torch.Tensor] = []

    def allocate_cache(self, blocks: int, window_blocks: int | None = None, slots: int = 1) -> None:
        self.cache.allocate(blocks, blocks if window_blocks is None else window_blocks)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        device = self._device
        with torch_step(device, by_default=False):
            step = _Step(chunks, self.cache, device, self.both_ways_layers)
            rows, wanted_states = logit_rows(chunks), state_rows(chunks)
            ids = torch.tensor([[id_ for c in chunks for id_ in c.token_ids]], device=device)
            stretches = [Stretch(c.images, c.start, c.end) for c in chunks]
            with showing(self._model, stretches, ids):
                output = self._model(
                    input_ids=ids,
                    position_ids=position_ids(stretches).to(device),
                    attention_mask=torch.ones_like(ids),  # or positions would suggest packing
                    use_cache=False,
                    logits_to_keep=torch.tensor(rows or [0], device=device),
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

    rule: Callable[..., torch.Tensor]
    local_size: int | None  # a sliding window or an attention chunk, by transformers' account

    @classmethod
    def defer(
        cls, *, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any
    ) -> "_Mask":
        return cls(mask_function, local_size)

    def allows(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        zero = queries.new_zeros(())
        return self.rule(zero, zero, queries, keys)

    def checked_window(self, device: torch.device) -> int | None:
        """A model may add to transformers' rule. This waits for a card, so a layer asks once."""
        size = self.local_size or 8
        queries = torch.tensor([0, 1, size - 1, size, 2 * size + 1], device=device)[:, None]
        keys = torch.arange(2 * size + 3, device=device)[None]
        allowed = self.allows(queries, keys)
        if (allowed & (keys > queries)).any():
            raise NotImplementedError("its attention is not causal")
        return None if (allowed & (keys <= queries - size)).any() else self.local_size

    def bias(self, bucket: Bucket, dtype: torch.dtype) -> torch.Tensor:
        allowed = self.allows(bucket.queries, bucket.keys) & (bucket.keys <= bucket.queries)
        return torch.full_like(allowed, -torch.inf, dtype=dtype).masked_fill_(allowed, 0)


class _Step:
    """What the layers of one pass share."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        cache: TorchCache,
        device: torch.device,
        both_ways_layers: frozenset[int],
    ) -> None:
        self.layer = 0
        self._chunks = chunks
        self._cache = cache
        self._device = device
        self._layouts: dict[int | None, Layout] = {}
        self._biases: dict[tuple[_Mask, int | None, bool], list[torch.Tensor]] = {}
        self._both_ways_layers = both_ways_layers
        for layer in cache.layers:  # now, since a copy to a card waits for all that is queued there
            self._layout(layer)

    def attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: _Mask,
        scoring: Scoring,
    ) -> torch.Tensor:
        """For the next layer. All are [rows, heads or kv heads, head size]."""
        both_ways = self.layer in self._both_ways_layers
        layer = self._store(keys, values, mask)
        buckets = self._layout(layer).buckets
        if (kind := (mask, layer.window, both_ways)) not in self._biases:
            self._biases[kind] = [mask.bias(bucket, query.dtype) for bucket in buckets]
            if both_ways:
                self._open_runs(buckets, self._biases[kind])
        output = query.new_empty(*query.shape[:2], values.shape[2])
        for bucket, bias in zip(buckets, self._biases[kind], strict=True):
            own = query[bucket.rows], *(part.index_select(0, bucket.slots) for part in layer[:2])
            q, k, v = (part.unflatten(0, (len(bias), -1)) for part in own)
            if q.shape[1] == 1:
                mixed = attend_decoding(q[:, 0], k, v, bias, scoring)
            else:
                mixed = attend_chunk(q[0], k[0], v[0], bias[0], scoring, bucket.earlier_keys)
            output[bucket.rows] = mixed.to(output.dtype)
        return output

    def _open_runs(self, buckets: list[Bucket], biases: list[torch.Tensor]) -> None:
        """Lets an image's tokens see the later ones of their run."""
        longer = (chunk for chunk in self._chunks if len(chunk.token_ids) > 1)
        for chunk, bucket, bias in zip(longer, buckets, biases, strict=False):  # these come first
            for _, _, run in chunk.images.rows(chunk.start, chunk.end) if chunk.images else ():
                later = (bucket.keys > bucket.queries) & (bucket.keys < run.stop)
                bias.masked_fill_(later & (bucket.queries >= run.start), 0)

    def _store(self, keys: torch.Tensor, values: torch.Tensor, mask: _Mask) -> CachedLayer:
        if self.layer == len(self._cache.layers):
            self._cache.add_layer(keys, values, mask.checked_window(self._device))
        layer = self._cache.layers[self.layer]
        self.layer += 1
        slots = self._layout(layer).new_slots
        layer.keys.index_copy_(0, slots, keys)
        layer.values.index_copy_(0, slots, values)
        return layer

    def _layout(self, layer: CachedLayer) -> Layout:
        if layer.window not in self._layouts:
            most = _GATHERED_ON_CPU if self._device.type == "cpu" else _GATHERED_ON_GPU
            most_keys = most // layer.token_values
            self._layouts[layer.window] = lay_out(
                self._chunks, layer.window, most_keys, self._device
            )
        return self._layouts[layer.window]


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
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, softcap, s_aux)
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return paged_step.attend(query, key, value, attention_mask, scoring)[None], None
