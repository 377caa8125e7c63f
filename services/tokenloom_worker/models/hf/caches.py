"""The KV caches of models that run in transformers."""

from collections import Counter
from typing import Any, NamedTuple

import torch

from tokenloom_worker.kv_cache import BLOCK_TOKENS, CacheSpec, LayerGroup, Pool
from tokenloom_worker.numerics import dtype_name


class CachedLayer(NamedTuple):
    """For one call of attention in a pass."""

    keys: torch.Tensor  # [slots, kv heads, head size]
    values: torch.Tensor  # their heads may have another size
    window: int | None

    @property
    def token_values(self) -> int:
        return self.keys.shape[1:].numel() + self.values.shape[1:].numel()


class TorchCache:
    """Paged keys and values. A model's first step shows their shapes, and with them the spec."""

    def __init__(self) -> None:
        self._blocks = {Pool.FULL: 0, Pool.WINDOW: 0}
        self.layers: list[CachedLayer] = []

    @property
    def spec(self) -> CacheSpec:
        kinds = Counter((layer.token_values, layer.window) for layer in self.layers)
        groups = tuple(
            LayerGroup(layers, size, window, pool=_pool_for(window))
            for (size, window), layers in kinds.items()
        )
        return _spec(groups, self.layers[0].keys.dtype)

    def allocate(self, blocks: int, window_blocks: int) -> None:
        self._blocks = {Pool.FULL: blocks, Pool.WINDOW: window_blocks}
        self.layers = [self._empty_like(*layer) for layer in self.layers]

    def add_layer(self, keys: torch.Tensor, values: torch.Tensor, window: int | None) -> None:
        """For keys and values like these, which are [rows, kv heads, head size]."""
        self.layers.append(self._empty_like(keys, values, window))

    def export_block(self, block: int, pool: Pool = Pool.FULL) -> bytes:
        parts = [part.flatten().view(torch.uint8) for part in self._parts_of(block, pool)]
        return torch.cat(parts).cpu().numpy().tobytes() if parts else b""

    def import_block(self, block: int, data: bytes, pool: Pool = Pool.FULL) -> None:
        if not (parts := self._parts_of(block, pool)):
            return
        raw = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(parts[0].device)
        with torch.inference_mode():  # in which the cache may have been made
            for part, piece in zip(parts, raw.split([p.nbytes for p in parts]), strict=True):
                part.copy_(piece.view(part.dtype).view(part.shape))

    def _empty_like(
        self, keys: torch.Tensor, values: torch.Tensor, window: int | None
    ) -> CachedLayer:
        slots = self._blocks[_pool_for(window)] * BLOCK_TOKENS  # pages cost nothing until written
        keys, values = (part.new_empty(slots, *part.shape[1:]) for part in (keys, values))
        return CachedLayer(keys, values, window)

    def _parts_of(self, block: int, pool: Pool) -> list[torch.Tensor]:
        slots = slice(block * BLOCK_TOKENS, (block + 1) * BLOCK_TOKENS)
        layers = (layer for layer in self.layers if _pool_for(layer.window) is pool)
        return [part[slots] for layer in layers for part in (layer.keys, layer.values)]


class ModelsOwnCache:
    """Stands for the state that a model keeps on each sequence. Its size is an estimate."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config(decoder=True)

        def size(name: str, default: int) -> int:
            try:
                return int(getattr(config, name))
            except (AttributeError, TypeError, RuntimeError):  # absent, or different in each layer
                return default

        heads = size("num_attention_heads", 1) or 1
        width = size("hidden_size", 4096) * min(1, size("num_key_value_heads", heads) / heads)
        group = LayerGroup(size("num_hidden_layers", 32), int(2 * width), paged=False)
        self.spec = _spec((group,), model.dtype)

    def export_block(self, block: int, pool: Pool = Pool.FULL) -> bytes:
        return b""

    def import_block(self, block: int, data: bytes, pool: Pool = Pool.FULL) -> None:
        """Its blocks hold nothing."""


def _spec(groups: tuple[LayerGroup, ...], dtype: torch.dtype) -> CacheSpec:
    return CacheSpec(groups, dtype_name(dtype), dtype.itemsize)


def _pool_for(window: int | None) -> Pool:
    return Pool.WINDOW if window else Pool.FULL
