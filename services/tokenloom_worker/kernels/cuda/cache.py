"""The KV cache in a card's memory."""

from dataclasses import dataclass

import torch

from tokenloom_worker.kernels.interface import CacheShape, HeadsShape
from tokenloom_worker.kv_cache import BLOCK_TOKENS, CacheSpec, Pool, groups_by_window


@dataclass(frozen=True)
class AttentionShape:
    """The kernels need every layer to have the same heads."""

    query_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer
    context: int

    @classmethod
    def of(cls, shape: CacheShape) -> "AttentionShape":
        layers = [layer for layer in shape.layers if isinstance(layer, HeadsShape)]
        assert len(layers) == len(shape.layers)
        (heads,) = {(layer.query_heads, layer.kv_heads, layer.head_dim) for layer in layers}
        return cls(*heads, tuple(layer.window for layer in layers), shape.context)


class CudaCache:
    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        groups = groups_by_window(shape.windows, 2 * shape.kv_heads * shape.head_dim)
        self.spec = CacheSpec(groups, str(dtype).removeprefix("torch."), dtype.itemsize)
        # [layers, keys and values, blocks * BLOCK_TOKENS, kv_heads, head_dim]
        sizes = (len(shape.windows), 2, 0, shape.kv_heads, shape.head_dim)
        self.slots = torch.zeros(sizes, dtype=dtype, device=device)

    def __len__(self) -> int:
        return self.slots.shape[2] // BLOCK_TOKENS

    def allocate(self, blocks: int) -> None:
        layers, pair, _, *head = self.slots.shape
        self.slots = self.slots.new_zeros(0)  # so that the card never holds two caches
        self.slots = self.slots.new_zeros(layers, pair, blocks * BLOCK_TOKENS, *head)

    def export_block(self, block: int, pool: Pool = Pool.FULL) -> bytes:
        return self._block(block).contiguous().view(torch.uint8).cpu().numpy().tobytes()

    def import_block(self, block: int, data: bytes, pool: Pool = Pool.FULL) -> None:
        target = self._block(block)
        target.copy_(torch.frombuffer(bytearray(data), dtype=target.dtype).view(target.shape))

    def _block(self, block: int) -> torch.Tensor:
        return self.slots.narrow(2, block * BLOCK_TOKENS, BLOCK_TOKENS)
