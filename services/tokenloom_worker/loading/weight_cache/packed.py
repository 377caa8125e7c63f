"""The tuned decoder's weights for a CPU, as one entry for each rank."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import torch

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.stored import StoredModel
from tokenloom_worker.kernels.cpu import packing
from tokenloom_worker.kernels.cpu.packing import Packed
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Graph, Linear
from tokenloom_worker.loading.weight_cache.entry import Entry, Writer
from tokenloom_worker.loading.weight_cache.store import Store, key_of
from tokenloom_worker.loading.weight_cache.surveys import Stamp, Surveyor, stamps_of
from tokenloom_worker.models import decoder
from tokenloom_worker.models.shards import Shard
from tokenloom_worker.models.weights import DecoderWeights

log = logging.getLogger(__name__)

# Their versions are part of the key.
_LIBRARIES = ("gguf", "numpy", "safetensors", "torch", "transformers")


@dataclass(frozen=True)
class PackedWeights:
    """Rank 0 sends this to the other ranks."""

    store: Store
    model_key: str
    paths: list[Path]
    stamps: list[Stamp]  # of the files, when they were surveyed

    @classmethod
    def of(
        cls, store: Store, stored: StoredModel, surveyor: Surveyor, quantize: str
    ) -> "PackedWeights":
        files, config = stored.files[0], stored.config.to_dict()
        config.pop("_name_or_path", None)
        key = key_of(
            sorted(surveyor.digests.items()),
            sorted((name, tensor.shape, tensor.dtype) for name, tensor in files.tensors.items()),
            # These stand for the rest of the headers. A new owner or path changes neither.
            [(stamp.size, stamp.modified_ns) for stamp in surveyor.stamps],
            [config, stored.dtype, stored.as_stored, quantize],
            [version(library) for library in _LIBRARIES],
        )
        return cls(store, key, files.paths, surveyor.stamps)

    def are_in_memory(self, ranks: int) -> bool:
        """Whether running workers have every rank's entry mapped."""
        return all(self.store.is_in_use(self._key(Shard(n, ranks))) for n in range(ranks))

    def attach(self, weights: DecoderWeights, shard: Shard) -> None:
        """Makes `weights` read from the cache. Changes nothing if the cache has no room."""

        def build(writer: Writer) -> object:
            log.info("packing the weights into %s (a first start does)", self.store.folder)
            index = _write(weights, shard, writer)
            if stamps_of(self.paths) != self.stamps:
                message = f"{self.paths[0]} changed while it was being read"
                raise Fault("files", message, "Start again once it is complete.", SETUP)
            return index

        size = weights.packed_bytes() // shard.count
        if entry := self.store.fetch(self._key(shard), size, build):
            weights.part = lambda name, _: _read(entry, entry.index[_hashed(name)])

    def _key(self, shard: Shard) -> str:
        return key_of(self.model_key, shard.index, shard.count)


class _Packer:
    """A graph that packs matrices, and ignores every operation on them."""

    def pack(self, weight_format: WeightFormat, *parts: Linear) -> Packed:
        return packing.pack(weight_format, parts, packing.Slabs())

    def pack_gated(self, weight_format: WeightFormat, gate: Linear, up: Linear) -> Packed:
        return packing.pack_gated(weight_format, gate, up, packing.Slabs())

    def __getattr__(self, operation: str) -> Callable[..., None]:
        return lambda *_: None


def _write(weights: DecoderWeights, shard: Shard, writer: Writer) -> dict[str, Any]:
    """Walks the forward pass, and holds only one matrix at a time."""
    index: dict[str, Any] = {}

    def write(name: object, make: Callable[[], Any]) -> Any:
        index[_hashed(name)] = _described(part := make(), writer)
        return part if isinstance(part, torch.Tensor) else None

    unchanged, weights.part = weights.part, write
    try:
        decoder.record(weights, shard, 1, cast(Graph[Any, Any], _Packer()), "packing the weights")
    finally:
        weights.part = unchanged
    return index


def _described(part: Packed | torch.Tensor, writer: Writer) -> Any:
    if isinstance(part, torch.Tensor):
        return writer.add(part)
    tensors = {"panels": part.panels, "bias": part.bias, "order": part.order}
    return {
        "format": part.format.label,
        "width": part.width,
        "depth": part.depth,
        "following": [_described(further, writer) for further in part.following],
        **{
            name: None if tensor is None else writer.add(tensor) for name, tensor in tensors.items()
        },
    }


def _read(entry: Entry, described: Any) -> Any:
    if not isinstance(described, dict):
        return entry.tensor(described).clone()
    return Packed(
        format=WeightFormat.named(described["format"]),
        panels=entry.tensor(described["panels"]),
        bias=described["bias"] and entry.tensor(described["bias"]),
        width=described["width"],
        depth=described["depth"],
        order=described["order"] and entry.tensor(described["order"]),
        following=tuple(_read(entry, further) for further in described["following"]),
    )


def _hashed(name: object) -> str:
    return hashlib.sha256(repr(name).encode()).hexdigest()[:32]
