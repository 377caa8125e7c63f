"""Parses the header of one GGUF file, and trusts no count or length in it.

The gguf library's reader maps the file and makes several arrays for each token, which takes many
seconds on a large vocabulary. It also follows any count, however large.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.faults import COPY_AGAIN, blaming, refuse_pointers
from tokenloom_worker.checkpoint.quant.as_q8_0 import FIT_Q8_0
from tokenloom_worker.checkpoint.quant.encodings import Encoding

_FLOATS = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_VERSIONS = (2, 3)
_FORMATS_BEFORE_GGUF = (b"lmgg", b"fmgg", b"tjgg")
_MAX_DIMENSIONS = 4
# Several times what the largest real headers hold.
_MAX_HEADER_BYTES = 2**27
_MAX_ENTRIES = 2**16  # keys, or tensors
_MAX_ITEMS = 2**23  # in all arrays together
_STRUCT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class GgufTensor(NamedTuple):
    shape: tuple[int, ...]  # in torch's order, and in weights
    type: GGMLQuantizationType
    path: Path
    offset: int  # from the start of the file

    @property
    def dtype(self) -> torch.dtype | None:
        """None if it is quantised."""
        return _FLOATS.get(self.type)

    @property
    def encoding(self) -> Encoding | None:
        """The encoding in which the kernels take the tensor without loss, if there is one."""
        name = self.type.name
        return Encoding.Q8_0 if name in FIT_Q8_0 else Encoding.__members__.get(name)

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_weights * block_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(path: Path) -> Header:
    """Also checks that the file is long enough for its tensors."""
    refuse_pointers(path)
    with blaming("files", path), path.open("rb") as file:
        return _Parser(path, file).header()


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = path.stat().st_size
        self._position = 0
        self._items = 0

    def header(self) -> Header:
        self._check_format()
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._damaged(f"it claims {tensor_count} tensors and {key_count} keys")
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name(metadata)
            metadata[key] = self._value(key)
        tensors: dict[str, GgufTensor] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        return Header(metadata, self._placed(tensors, alignment))

    def _check_format(self) -> None:
        magic = self._take(4)
        if magic in _FORMATS_BEFORE_GGUF:
            message = f"{self._path} is in GGML's format, which came before GGUF"
            raise Fault("files", message, "Convert the model again with a current llama.cpp.")
        if magic != b"GGUF":
            message = f"{self._path} is not a GGUF file: it starts with {magic!r}"
            raise Fault("files", message, COPY_AGAIN)
        (version,) = self._numbers("I", 1)
        if version in (known << 24 for known in _VERSIONS):
            message = f"{self._path} was written for a big-endian processor"
            raise Fault("files", message, "Use the little-endian file.", SETUP)
        if version not in _VERSIONS:
            message = f"{self._path} is of GGUF version {version}, and only 2 and 3 are read"
            raise Fault("files", message, "Download it again, or convert the model again.")

    def _value(self, key: str) -> Any:
        (kind,) = self._numbers("I", 1)
        if kind != GGUFValueType.ARRAY:
            return self._values(key, kind, 1)[0]
        (kind,), (count,) = self._numbers("I", 1), self._numbers("Q", 1)
        self._items += count
        if self._items > _MAX_ITEMS:
            raise self._damaged(f"{key!r:.80} claims {count} items")
        return self._values(key, kind, count)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind not in _STRUCT_CODES:
            raise self._damaged(f"{key!r:.80} has values of type {kind}")
        return list(self._numbers(_STRUCT_CODES[kind], count))

    def _tensor(self, name: str) -> GgufTensor:
        (dimensions,) = self._numbers("I", 1)
        if dimensions > _MAX_DIMENSIONS:
            raise self._damaged(f"{name!r:.80} claims {dimensions} dimensions")
        shape = self._numbers("Q", dimensions)[::-1] or (1,)
        (number,), (offset,) = self._numbers("I", 1), self._numbers("Q", 1)
        if number not in GGML_QUANT_SIZES:
            message = f"{name!r:.80} in {self._path} is of type {number}, which is unknown here"
            remedy = "Run `pip install --upgrade gguf`, or use another quantisation of the model."
            raise Fault("files", message, remedy, SETUP)
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"{name!r:.80} has the shape {shape}, which no {kind.name} has")
        return GgufTensor(shape, kind, self._path, offset)

    def _placed(self, tensors: dict[str, GgufTensor], alignment: Any) -> dict[str, GgufTensor]:
        """Makes the offsets absolute. In the file, they count from the header's end."""
        if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment is {alignment!r:.80}")
        start, end = self._position + -self._position % alignment, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            # Tensors leave no gaps, so this also finds most damage to a shape or a type.
            if tensor.offset != end + -end % alignment:
                raise self._damaged(f"{name!r:.80} does not start where the tensor before ends")
            end = tensor.offset + tensor.nbytes
        if tensors and start + end > self._size:
            message = f"{self._path} is cut short: it has {self._size} of {start + end} bytes"
            raise Fault("files", message, COPY_AGAIN)
        return {name: t._replace(offset=start + t.offset) for name, t in tensors.items()}

    def _new_name(self, taken: dict[str, Any]) -> str:
        if (name := self._string()) in taken:
            raise self._damaged(f"it has {name!r:.80} twice")
        return name

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self._take(layout.size))

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position > _MAX_HEADER_BYTES:
            raise self._damaged(f"its header claims at least {self._position} bytes")
        if self._position > self._size or len(data := self._file.read(count)) != count:
            message = f"{self._path} is cut short: it ends inside its header, at {self._size} bytes"
            raise Fault("files", message, COPY_AGAIN)
        return data

    def _damaged(self, cause: str) -> Fault:
        return Fault("files", f"{self._path} is damaged: {cause}", COPY_AGAIN)
