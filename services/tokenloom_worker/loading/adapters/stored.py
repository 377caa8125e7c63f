"""A worker's adapters between their uses: checked, hashed, and safe from later changes."""

import hashlib
import io
import json
import logging
import mmap
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.faults import blaming
from tokenloom_worker.checkpoint.lora import files
from tokenloom_worker.checkpoint.lora.config import LoraConfig
from tokenloom_worker.checkpoint.lora.files import Factor, Pair, StoredPair, StoredTensor
from tokenloom_worker.resources import GIB, own_mapping

log = logging.getLogger(__name__)

_SPARE_DISK_BYTES = GIB
_EXPONENTS = {"F32": 0x7F800000, "BF16": 0x7F80, "F16": 0x7C00}  # all ones: NaN or infinite

Buffer = bytes | mmap.mmap


@dataclass(frozen=True)
class StoredAdapter:
    names: list[str]
    path: Path
    config: LoraConfig
    digest: str  # of what it computes, so a new path, name or order of tensors changes nothing
    size: int
    shapes: files.Shapes
    prefix: str  # what the adapter puts before a module's bare name
    rank: int  # the highest
    changes_the_tower: bool  # only its pairs for text are ever applied
    copy: tuple[BinaryIO, int] | None  # a file, and where the copy starts in it

    def read(self) -> dict[str, Pair]:
        """Gives the weights that the worker started with, or raises a Fault."""
        data = own_mapping(self.size)
        with blaming("files", self.path):
            if self.copy:
                _read_into(data, *self.copy)
                return self._parse(data)
            with self.path.open("rb") as file:
                _read_into(data, file, 0)
        with suppress(Fault, KeyError, ValueError):  # any other content, or none
            if _digest(pairs := self._parse(data)) == self.digest:
                return pairs
        message = f"{self.path} has changed since the worker started, which kept no copy of it"
        raise Fault("files", message, "Start the worker again.", SETUP)

    def _parse(self, data: mmap.mmap) -> dict[str, Pair]:
        return _pairs(data, files.pairs_of(files.read_header(data, self.path), self.config))


class Intake:
    """Copies adapters into one file with no name, which the system frees when the worker ends.

    A trainer may overwrite an adapter before its first use here, as by a stream that fails over.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._end: int | None = 0  # None once a copy has failed
        self._shapes: dict[str, files.Shapes] = {}  # shared, since most adapters have the same

    def take(self, folder: Path, names: list[str]) -> StoredAdapter:
        config, path = files.read_config(folder), folder / files.WEIGHTS
        with blaming("files", path):
            data = path.read_bytes()
        tensors = files.read_header(io.BytesIO(data), path)
        if config.why_not_plain() or files.why_not_pairs(tensors):
            message = f"{folder} changed while it was being read"
            raise Fault("files", message, "Start again once it is complete.", SETUP)
        pairs = _pairs(data, stored := files.pairs_of(tensors, config))
        if spoilt := [stored[m].module for m, pair in pairs.items() if not _is_finite(pair)]:
            remedy = "Take it from an earlier checkpoint of the training."
            raise Fault("adapter", "some weights are NaN or infinite", remedy, names=spoilt)
        shapes = {module: (p.b.shape[0], p.a.shape[1]) for module, p in stored.items()}
        module, first = next(iter(stored.items()))
        return StoredAdapter(
            names=names,
            path=path,
            config=config,
            digest=_digest(pairs),
            size=len(data),
            shapes=self._shapes.setdefault(repr(shapes), shapes),
            prefix=first.module.removesuffix(module),
            rank=max(pair.a.shape[0] for pair in stored.values()),
            changes_the_tower=files.changes_the_tower(tensors),
            copy=self._keep(data, names[0]),
        )

    @cached_property
    def _file(self) -> BinaryIO:
        self._folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self._folder)

    def _keep(self, data: bytes, name: str) -> tuple[BinaryIO, int] | None:
        if (start := self._end) is None:
            return None
        try:
            file = self._file
            if shutil.disk_usage(self._folder).free < len(data) + _SPARE_DISK_BYTES:
                raise OSError(0, "less than 1 GiB would be left")
            file.write(data)
            file.flush()
        except OSError as error:
            self._end = None
            log.warning(
                "cannot keep copies of adapters in %s (%s): from %s on, one that is overwritten "
                "fails until the worker starts again. Set NUMBA_CACHE_DIR to a folder with room.",
                *(self._folder, error.strerror, name),
            )
            return None
        self._end = start + len(data)
        return file, start


def _read_into(data: mmap.mmap, file: BinaryIO, start: int) -> None:
    """By position, since threads share the file. A short file leaves zeros."""
    view, done = memoryview(data), 0
    while done < len(view) and (count := os.preadv(file.fileno(), [view[done:]], start + done)):
        done += count


def _pairs(data: Buffer, stored: Mapping[str, StoredPair]) -> dict[str, Pair]:
    def factor(tensor: StoredTensor) -> Factor:
        width = files.VALUE_BYTES[tensor.dtype]
        bits = np.frombuffer(data, f"<u{width}", tensor.size // width, tensor.start)
        return Factor(bits.reshape(tensor.shape), tensor.dtype)

    return {module: Pair(factor(p.a), factor(p.b), p.scale) for module, p in stored.items()}


def _is_finite(pair: Pair) -> bool:
    return all((bits & _EXPONENTS[dtype]).max() < _EXPONENTS[dtype] for bits, dtype in pair[:2])


def _digest(pairs: Mapping[str, Pair]) -> str:
    digest = hashlib.sha256()
    for module, (a, b, scale) in sorted(pairs.items()):
        for bits, dtype in (a, b):
            digest.update(json.dumps([module, scale, dtype, bits.shape]).encode())
            digest.update(bits.data)
    return digest.hexdigest()
