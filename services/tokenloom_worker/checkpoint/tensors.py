"""Where weights come from: anything that gives one named tensor at a time."""

import json
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from tokenloom_worker.checkpoint.faults import blaming
from tokenloom_worker.checkpoint.files import DTYPES, WeightFiles, open_file, read_into
from tokenloom_worker.checkpoint.quant.encodings import Encoded, Encoding
from tokenloom_worker.checkpoint.quant.four_bit import Packing, find_four_bit
from tokenloom_worker.checkpoint.quant.scaled import find_scaled

_MAPPED_BYTES = 2**26  # after reading this much, map a .bin file anew to free its pages


class TensorSource(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of every tensor, by its stored name. No weight is read to learn the shapes."""

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        """The tensor, or only `tensor[index]`. It may be mapped from a file: keep only a copy."""

    def encoding(self, name: str) -> Encoding | None:
        """The encoding in which a matrix, or a stack, can be read without widening, if any."""

    def read_encoded(self, name: str, index: int | None = None) -> Encoded:
        """That matrix, as [outputs, inputs] whatever `shapes` says."""

    def release(self, name: str) -> None:
        """Call this once, after every part of the tensor has been read."""

    def same(self, first: str, second: str) -> bool:
        """Whether two names stand for equal tensors."""


class PlainTensors(ABC):
    """The base of a TensorSource that offers no tensor in a quantised encoding."""

    @abstractmethod
    def read(self, name: str, index: int | None = None) -> torch.Tensor: ...

    def encoding(self, name: str) -> Encoding | None:
        return None

    def read_encoded(self, name: str, index: int | None = None) -> Encoded:
        raise KeyError(name)

    def release(self, name: str) -> None:  # noqa: B027
        """Nothing is held."""

    def same(self, first: str, second: str) -> bool:
        return first == second or torch.equal(self.read(first), self.read(second))


class FileTensors:
    """Reads safetensors or .bin files. A quantised tensor appears under its plain name."""

    def __init__(self, files: WeightFiles, packing: Packing | None = None) -> None:
        self._files = files
        self.shapes = {name: tuple(tensor.shape) for name, tensor in files.tensors.items()}
        self._scaled = find_scaled(files.tensors)
        for name, scaled in self._scaled.items():
            for part in (scaled.values, scaled.scales, *scaled.unused):
                self.shapes.pop(part, None)
            self.shapes[name] = scaled.shape
        self._four_bit = find_four_bit(files.tensors, packing) if packing else {}
        for name, matrix in self._four_bit.items():
            for part in matrix.parts:
                del self.shapes[part]
            self.shapes[name] = matrix.shape
        self._headers: dict[Path, tuple[int, dict[str, Any]]] = {}
        self._bin_path: Path | None = None
        self._bin: dict[str, torch.Tensor] = {}
        self._bin_read_bytes = 0

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        if matrix := self._four_bit.get(name):
            widened = matrix.widened(self._read_stored)
            return widened if index is None else widened[index]
        if not (scaled := self._scaled.get(name)):
            return self._read_stored(name, index)
        values = self._read_stored(scaled.values, index)
        return scaled.widen(values, self._read_stored(scaled.scales, index))

    def encoding(self, name: str) -> Encoding | None:
        quantised = self._four_bit.get(name) or self._scaled.get(name)
        return quantised.encoding if quantised else None

    def read_encoded(self, name: str, index: int | None = None) -> Encoded:
        if matrix := self._four_bit.get(name):
            return matrix.encoded(self._read_stored)
        scaled = self._scaled[name]
        return scaled.encode(*(self._read_stored(n, index) for n in (scaled.values, scaled.scales)))

    def release(self, name: str) -> None:
        """Nothing is held."""

    def same(self, first: str, second: str) -> bool:
        known = self._content(first)
        if first == second or (known and known == self._content(second)):
            return True
        return torch.equal(self.read(first), self.read(second))

    def _content(self, name: str) -> object:
        """A value that is equal for equal unquantised tensors. None if the digest is unknown."""
        if name in self._scaled or name not in self._files.digests:
            return None
        return self._files.digests[name], self._files.tensors[name].dtype, self.shapes[name]

    def _read_stored(self, name: str, index: int | None = None) -> torch.Tensor:
        with blaming("files", path := self._files.path_of[name]):
            if path.suffix == ".safetensors":
                return self._read_range(path, name, index)
            return self._read_pickled(path, name, index)

    def _read_range(self, path: Path, name: str, index: int | None) -> torch.Tensor:
        # Unless it maps the file, the safetensors library reads a whole tensor to give a slice.
        with path.open("rb") as file:
            if path not in self._headers:
                length = int.from_bytes(file.read(8), "little")
                self._headers[path] = 8 + length, json.loads(file.read(length))
            data_start, header = self._headers[path]
            entry = header[name]
            shape = entry["shape"] if index is None else entry["shape"][1:]
            tensor = torch.empty(shape, dtype=DTYPES[entry["dtype"]])
            file.seek(data_start + entry["data_offsets"][0] + (index or 0) * tensor.nbytes)
            read_into(tensor, file)
        return tensor

    def _read_pickled(self, path: Path, name: str, index: int | None) -> torch.Tensor:
        # Opening a .bin file is too slow to do for each tensor.
        remap = self._bin_read_bytes > _MAPPED_BYTES and zipfile.is_zipfile(path)
        if path != self._bin_path or remap:
            self._bin, self._bin_path, self._bin_read_bytes = {}, path, 0
            with open_file(path, mapped=True) as tensors:
                self._bin = tensors
        tensor = self._bin[name] if index is None else self._bin[name][index]
        self._bin_read_bytes += tensor.nbytes
        return tensor.detach()


class ModelTensors(PlainTensors):
    """The weights of a transformers model that is in memory, as after an adapter's merge.

    Drop the model itself, and no weight is held twice: `release` frees each matrix.
    """

    def __init__(self, model: Any) -> None:
        self._held = dict(model.state_dict(keep_vars=True))
        self._tensors = WeakValueDictionary(self._held)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._held.items()}

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name].detach()
        return tensor if index is None else tensor[index]

    def release(self, name: str) -> None:
        if len(self.shapes[name]) > 1:
            del self._held[name]


@dataclass
class _Unread:
    source: TensorSource
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.source.read(self.name)[index].contiguous()

    def get_shape(self) -> list[int]:
        return list(self.source.shapes[self.name])


def unread_state_dict(source: TensorSource) -> dict[str, Any]:
    """transformers reads each value with `[...]`, one at a time, and only if the model uses it."""
    return {name: _Unread(source, name) for name in source.shapes}


def zero_biases(source: TensorSource) -> list[str]:
    """AutoGPTQ saves a bias for every matrix, even where the model has none."""
    return [
        name for name in source.shapes if name.endswith(".bias") and not source.read(name).any()
    ]
