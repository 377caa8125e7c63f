"""The KV caches of models that run in transformers."""

from collections import Counter
from typing import Any

import torch

from tokenloom_worker.kv_cache import BLOCK_TOKENS, CacheSpec, LayerGroup, Pool


class TorchCache:
    """Paged keys and values. A model's first step shows their shapes, and with them the spec."""

    def __init__(self, blocks: int = 0) -> None:
        self._slots = blocks * BLOCK_TOKENS
        # For each call of attention in a pass: keys and values, [slots, kv heads, head size].
        self._layers: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def spec(self) -> CacheSpec:
        """No group has a window: the model's own mask applies that."""
        sizes = Counter(keys[0].numel() + values[0].numel() for keys, values in self._layers)
        groups = tuple(LayerGroup(layers, size) for size, layers in sizes.items())
        return _spec(groups, self._layers[0][0].dtype)

    def allocate(self, blocks: int) -> None:
        self._slots = blocks * BLOCK_TOKENS
        self._layers = [(self._like(keys), self._like(values)) for keys, values in self._layers]

    def layer(
        self, index: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The cache that such keys and values, [rows, kv heads, head size], go in."""
        if index == len(self._layers):
            self._layers.append((self._like(keys), self._like(values)))
        return self._layers[index]

    def export_block(self, block: int, pool: Pool = Pool.FULL) -> bytes:
        parts = [part.flatten().view(torch.uint8) for part in self._parts_of(block)]
        return torch.cat(parts).cpu().numpy().tobytes()

    def import_block(self, block: int, data: bytes, pool: Pool = Pool.FULL) -> None:
        parts, raw = self._parts_of(block), torch.frombuffer(bytearray(data), dtype=torch.uint8)
        with torch.inference_mode():  # in which the cache may have been made
            for part, piece in zip(parts, raw.split([p.nbytes for p in parts]), strict=True):
                part.copy_(piece.view(part.dtype).view(part.shape))

    def _like(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_empty(self._slots, *rows.shape[1:])  # pages cost nothing until written

    def _parts_of(self, block: int) -> list[torch.Tensor]:
        slots = slice(block * BLOCK_TOKENS, (block + 1) * BLOCK_TOKENS)
        return [tensor[slots] for pair in self._layers for tensor in pair]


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
    return CacheSpec(groups, str(dtype).removeprefix("torch."), dtype.itemsize)
