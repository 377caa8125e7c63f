"""One model in GGUF, over one file or several: its metadata, and one tensor at a time."""

from pathlib import Path
from typing import Any

import gguf
import torch

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.faults import blaming
from tokenloom_worker.checkpoint.files import read_into
from tokenloom_worker.checkpoint.gguf.header import GgufTensor, read_header
from tokenloom_worker.checkpoint.gguf.names import parts_of
from tokenloom_worker.checkpoint.quant.as_q8_0 import FIT_Q8_0, as_q8_0


class GgufFile:
    """`path` may be any part of a split model. Only the headers are read, and no file is held."""

    def __init__(self, path: Path) -> None:
        self.paths = [path.with_name(name) for name in parts_of(path.name)]
        self.path = self.paths[0]
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, GgufTensor] = {}
        for number, part in enumerate(self.paths):
            self._add_part(number, part)
        if (listed := self.metadata.get("split.tensors.count")) not in (None, len(self.tensors)):
            found = len(self.tensors)
            message = f"{self.path} lists {listed!r:.80} tensors, and its parts hold {found}"
            raise Fault("files", message, "Download or copy all the parts again.")

    def read_bytes(self, name: str, index: int | None = None) -> torch.Tensor:
        """uint8 [..., a row's bytes], of the tensor or of `tensor[index]`."""
        tensor = self.tensors[name]
        shape = [*tensor.shape[:-1], tensor.row_bytes]
        if index is not None and not (len(shape) > 1 and 0 <= index < shape.pop(0)):
            raise IndexError(f"{name} has the shape {tensor.shape}, so no part {index}")
        with blaming("files", tensor.path), tensor.path.open("rb") as file:
            data = torch.empty(shape, dtype=torch.uint8)
            file.seek(tensor.offset + (index or 0) * data.nbytes)
            read_into(data, file)
        return data

    def read_encoded(self, name: str, index: int | None = None) -> torch.Tensor:
        """As `read_bytes`, but converted to the tensor's `encoding`."""
        data, kind = self.read_bytes(name, index), self.tensors[name].type.name
        return as_q8_0(data, kind) if kind in FIT_Q8_0 else data

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        """Floats are as they are stored. Any other type is widened to float32."""
        data, kind = self.read_bytes(name, index), self.tensors[name].type
        if dtype := self.tensors[name].dtype:
            return data.view(dtype)
        try:
            return torch.from_numpy(gguf.dequantize(data.numpy(), kind))
        except NotImplementedError as error:
            message = f"{name!r:.80} is of type {kind.name}, which the gguf library cannot widen"
            remedy = "Use another quantisation of the model."
            raise Fault("weights", message, remedy, SETUP) from error

    def _add_part(self, number: int, part: Path) -> None:
        count = len(self.paths)
        if count > 1 and not part.exists():
            message = f"{part} is missing, and the model is split into {count} files"
            raise Fault("files", message, "Download or copy all the parts into one folder.")
        metadata, tensors = read_header(part)
        place = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if place != (number, count):
            said = f"split.no is {place[0]!r:.80} and split.count is {place[1]!r:.80}"
            remedy = "Give each part its own name back, such as NAME-00001-of-00003.gguf."
            raise Fault("files", f"the name of {part} does not fit its header: {said}", remedy)
        if twice := sorted(self.tensors.keys() & tensors.keys()):
            message = f"{part} holds {twice[0]!r:.80}, as an earlier part does"
            raise Fault("files", message, "Download or copy all the parts again.")
        self.metadata = metadata | self.metadata
        self.tensors |= tensors
