"""The files that hold a checkpoint's weights: checked, measured, hashed and opened."""

import hashlib
import pickle
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.download import MODEL_FILES, shards_listed
from tokenloom_worker.checkpoint.faults import (
    COPY_AGAIN,
    blaming,
    one_line,
    raise_if_not_the_checkpoints,
    read_json,
    refuse_pointers,
)
from tokenloom_worker.checkpoint.mismatches import extremes

SURVEY_THREADS = 8  # each thread holds one tensor in memory
_SAVE_AGAIN = "Save the model again with save_pretrained."
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# As safetensors names them.
DTYPES = _FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}


class Summary(NamedTuple):
    digest: str
    extremes: torch.Tensor


class WeightFiles:
    """Reads only the headers, which reveal a file that is missing, cut short or an LFS pointer."""

    digests: Mapping[str, str] = {}  # by tensor name, if an earlier start has hashed them

    def __init__(self, folder: Path, names: tuple[str, ...] = MODEL_FILES) -> None:
        self._folder, self.paths = folder, _find(folder, names)
        refuse_pointers(*self.paths)
        self.tensors: dict[str, torch.Tensor] = {}  # shapes and types only
        self.path_of: dict[str, Path] = {}
        for path in self.paths:
            self.tensors |= (headers := _headers(path))
            self.path_of |= dict.fromkeys(headers, path)

    @property
    def dtype(self) -> torch.dtype:
        """The matrices' dtype. config.json is no guide: after a merge it often says float16."""
        counts: Counter[torch.dtype] = Counter()
        for tensor in self.tensors.values():
            if tensor.is_floating_point() and tensor.dim() in (2, 3):
                counts[tensor.dtype] += tensor.numel()
        commonest = max(counts, key=counts.__getitem__, default=torch.float32)
        if commonest == torch.bfloat16 or set(counts) == {torch.float16}:
            return commonest
        return torch.float32

    @property
    def reading_bytes(self) -> int:
        """The peak memory for one tensor while the tuned decoder packs it."""
        return max(tensor.nbytes for tensor in self.tensors.values())

    def stored_config(self) -> dict[str, Any]:
        """config.json as it is stored. transformers' parsed config differs between releases."""
        return dict(read_json(self._folder / "config.json"))

    def bytes_in(self, dtype: torch.dtype | None) -> int:
        """The memory that the weights take once loaded. None keeps them as they are stored."""
        if dtype is None:
            return sum(path.stat().st_size for path in self.paths)
        return sum(tensor.numel() for tensor in self.tensors.values()) * dtype.itemsize

    def survey(self, threads: int) -> dict[str, Summary]:
        """Hashes every tensor. The result does not depend on the sharding or the file format."""
        summaries: dict[str, Summary] = {}
        with ThreadPoolExecutor(min(threads, SURVEY_THREADS)) as pool:
            for path in self.paths:
                with blaming("files", path), open_file(path, mapped=True) as tensors:
                    summaries |= zip(tensors, pool.map(_summary, tensors.values()), strict=True)
        return summaries

    @contextmanager
    def state_dict(self, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
        """Tensors, or slices that `[...]` reads.

        Nothing is mapped: mapped pages would stay resident beside their converted copies, and
        would change under a running worker if the file were overwritten.
        """
        with ExitStack() as stack:
            state: dict[str, Any] = {}
            for path in self.paths:
                shard = stack.enter_context(open_file(path, mapped=False))
                for name in list(shard):
                    value = shard.pop(name)
                    matrix = torch.is_tensor(value) and value.dim() == 2
                    state[name] = value.to(dtype) if matrix and value.is_floating_point() else value
            yield state


def _find(folder: Path, names: tuple[str, ...]) -> list[Path]:
    for name in names:
        if (folder / name).is_file():
            return [folder / name]
        shards = shards_listed(index := folder / f"{name}.index.json")
        missing = [shard for shard in shards if not shard.is_file()]
        # A hub download fetches the index of every format, and the shards of only one.
        if missing and (missing != shards or name == names[-1]):
            raise Fault("files", f"{missing[0]} is missing, and {index.name} lists it", COPY_AGAIN)
        if shards and not missing:
            return shards
    wanted = ", ".join(f"{name}[.index.json]" for name in names)
    remedy = "Download them, or save the model again with save_pretrained."
    raise Fault("files", f"{folder} has no weights: none of {wanted} is whole", remedy)


def _headers(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix != ".safetensors":
            stored = torch.load(path, map_location="meta", weights_only=True)
            if others := [name for name, value in stored.items() if not torch.is_tensor(value)]:
                message = f"{path} is a trainer's checkpoint: its {others[0]!r} is not a tensor"
                raise Fault("files", message, _SAVE_AGAIN)
            return dict(stored)
        with open_file(path, mapped=False) as slices:
            return {
                name: torch.empty(
                    part.get_shape(),
                    dtype=_FLOATS.get(part.get_dtype(), torch.uint8),
                    device="meta",
                )
                for name, part in slices.items()
            }
    except Fault:
        raise
    except Exception as error:
        raise_if_not_the_checkpoints(error, "files", path, we_parse=True)
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            message = f"{path} holds more than weights, and reading it could run code"
            raise Fault("files", message, _SAVE_AGAIN) from error
        cause = "" if isinstance(error, pickle.UnpicklingError) else f" ({one_line(error)})"
        message = f"{path} is cut short or damaged, at {path.stat().st_size} bytes{cause}"
        raise Fault("files", message, COPY_AGAIN) from error


@contextmanager
def open_file(path: Path, mapped: bool) -> Iterator[dict[str, Any]]:
    """Tensors, or slices that `[...]` reads. Only a .bin file is ever mapped."""
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    else:
        mapped = mapped and zipfile.is_zipfile(path)  # files from before torch 1.6 cannot be mapped
        yield torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


def read_into(tensor: torch.Tensor, file: BufferedReader) -> None:
    """Fills a contiguous tensor from the file's position."""
    if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
        raise Fault("files", f"{file.name} was cut short while it was being read", COPY_AGAIN)


def _summary(stored: Any) -> Summary:
    tensor = stored[...].detach().contiguous().flatten()
    return Summary(
        hashlib.sha256(tensor.view(torch.uint8).numpy().data).hexdigest(), extremes(tensor)
    )
