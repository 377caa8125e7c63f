"""An adapter's folder, and the pairs of matrices in its safetensors file."""

import json
import math
import mmap
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.faults import COPY_AGAIN, blaming, read_json, refuse_pointers
from tokenloom_worker.checkpoint.lora.config import LoraConfig

WEIGHTS = "adapter_model.safetensors"
VALUE_BYTES = {"F32": 4, "BF16": 2, "F16": 2}

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)*")
# No token of text passes through these parts of a model that also sees or hears.
_NOT_FOR_TEXT = re.compile(r"(^|\.)(visual|\w*(vision|audio)\w*|multi_modal_projector|connector)\.")
_TABLE = re.compile(r"(^|\.)(lm_head|embed_out|output|output_layer)$")
_ROUTED = re.compile(r"\.(experts|router)(\.|$)|\.(mlp|block_sparse_moe)\.gate$")
_MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library


class StoredTensor(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    start: int  # in the file
    size: int  # in bytes


class StoredPair(NamedTuple):
    """Adds scale * b(a(x)) to a module's output."""

    module: str  # as the adapter names it
    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    scale: float


class Factor(NamedTuple):
    bits: Any  # a NumPy array of unsigned integers, since NumPy has no bfloat16
    dtype: str


class Pair(NamedTuple):
    """A StoredPair that has been read."""

    a: Factor
    b: Factor
    scale: float


Shapes = dict[str, tuple[int, int]]  # modules' outputs and inputs, by bare name


def bare_name(module: str) -> str:
    """The same whether the decoder was trained alone, under its head or in a vision model."""
    return _WRAPPERS.sub("", module, count=1)


def may_be_adapted(module: str) -> bool:
    return not any(kind.search(module) for kind in (_NOT_FOR_TEXT, _TABLE, _ROUTED))


def changes_the_tower(tensors: Iterable[str]) -> bool:
    return any(_NOT_FOR_TEXT.search(name) and "audio" not in name for name in tensors)


def read_config(folder: Path) -> LoraConfig:
    refuse_pointers(path := folder / "adapter_config.json", folder / WEIGHTS)
    if not path.is_file():
        remedy = "Give the folder that peft's save_pretrained wrote, or serve this one as a MODEL."
        if inner := [str(found.parent) for found in folder.glob(f"*/{path.name}")]:
            remedy = f"Perhaps you meant {max(inner, key=lambda name: (len(name), name))}."
        raise Fault("adapter", f"{folder} has no adapter_config.json", remedy, SETUP)
    return LoraConfig(read_json(path))


def read_header(file: BinaryIO | mmap.mmap, path: Path) -> dict[str, StoredTensor]:
    file.seek(0, 2)
    size, tensors = file.tell(), {}
    file.seek(0)
    damaged = Fault("files", f"{path} is cut short or damaged, at {size} bytes", COPY_AGAIN)
    if (length := int.from_bytes(file.read(8), "little")) > min(size - 8, _MAX_HEADER_BYTES):
        raise damaged
    with blaming("files", path, we_parse=True):
        for name, entry in json.loads(file.read(length)).items():
            if name == "__metadata__":
                continue
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            tensor = StoredTensor(entry["dtype"], tuple(entry["shape"]), start, end - start)
            width = VALUE_BYTES.get(tensor.dtype)
            fills = not width or width * math.prod(tensor.shape) == tensor.size
            if not (fills and 8 + length <= start <= end <= size):
                raise damaged
            tensors[name] = tensor
    return tensors


def why_not_pairs(tensors: dict[str, StoredTensor]) -> str:
    """Empty if all that bears on text is low-rank pairs for the layers' plain matrices."""
    for name, tensor in tensors.items():
        if _NOT_FOR_TEXT.search(name):
            continue
        factor = _FACTOR.fullmatch(name)
        if "lora_embedding_" in name or (factor and _TABLE.search(factor["module"])):
            return "it changes the embedding or the head"
        if not factor:
            return f"it holds a whole tensor, {name}"
        if _ROUTED.search(factor["module"]):
            return "it changes experts or their router"
        if len(tensor.shape) != 2 or not tensor.size or tensor.dtype not in VALUE_BYTES:
            return f"its {name} is not a matrix of 16-bit or 32-bit floats"
    return ""


def pairs_of(tensors: dict[str, StoredTensor], config: LoraConfig) -> dict[str, StoredPair]:
    """By bare name, for tensors that `why_not_pairs` has passed."""
    sides: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        if (factor := _FACTOR.fullmatch(name)) and not _NOT_FOR_TEXT.search(name):
            sides.setdefault(factor["module"], {})[factor["side"]] = tensor
    if not sides:
        remedy = "Take it from one of the trainer's checkpoints."
        raise Fault("adapter", f"{WEIGHTS} holds no tensors for the text model", remedy)
    pairs = {}
    with blaming("adapter", "adapter_config.json", "Mend it, or copy it again.", we_parse=True):
        for module, found in sides.items():
            if len(found) < 2:
                raise Fault("adapter", f"{module} has only one of lora_A and lora_B", COPY_AGAIN)
            a, b, rank = found["A"], found["B"], config.rank(module)
            if (a.shape[0], b.shape[1]) != (rank, rank) or config.targets(module) is False:
                message = f"adapter_config.json does not describe its {module} of rank {a.shape[0]}"
                raise Fault("adapter", message, "Use the config that was saved with the weights.")
            pairs[bare_name(module)] = StoredPair(module, a, b, config.scale(module))
    return pairs
