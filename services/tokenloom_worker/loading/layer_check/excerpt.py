"""A checkpoint as both sides see it: with a short vocabulary and a narrow window.

Only the config is edited, so each side still has to read those values from it and apply them.
"""

import re
from pathlib import Path
from typing import Any

import torch

from tokenloom_worker.checkpoint.config import ignore_untrusted_code, read_config
from tokenloom_worker.checkpoint.files import WeightFiles
from tokenloom_worker.checkpoint.gguf.opening import open_gguf
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.tensors import FileTensors, PlainTensors, TensorSource

_VOCABULARY = 2048
_WINDOW = 24  # short enough for a few dozen tokens to pass
_VOCABULARY_KEYS = ("vocab_size", "vocab_size_per_layer_input")


def open_excerpt(folder: Path, dtype: torch.dtype) -> tuple[Any, "ExcerptTensors"]:
    """`folder` may be a GGUF file, whose weights reach both sides widened."""
    source: TensorSource
    if folder.is_file():
        model = open_gguf(folder)
        config, source = model.read_config(), model.source(encoded=False)
    else:
        config = read_config(folder, trust_remote_code=False)
        source = FileTensors(WeightFiles(folder), quantised.packing_of(config))
    ignore_untrusted_code(config, trust_remote_code=False)
    text = config.get_text_config(decoder=True)
    for part in (config, text):  # quantised tensors reach both sides widened
        vars(part).pop("quantization_config", None)
    sizes = {getattr(text, key, None) or 0 for key in _VOCABULARY_KEYS}
    for key, most in (
        dict.fromkeys(_VOCABULARY_KEYS, _VOCABULARY) | {"sliding_window": _WINDOW}
    ).items():
        if (getattr(text, key, None) or 0) > most:
            setattr(text, key, most)
    if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
        text.pad_token_id = 0
    return config, ExcerptTensors(source, dtype, sizes)


class ExcerptTensors(PlainTensors):
    """Every tensor is rounded to `dtype`, so that the two sides start from the same numbers."""

    def __init__(self, source: TensorSource, dtype: torch.dtype, vocabularies: set[int]) -> None:
        self._source, self.dtype = source, dtype
        self.shapes = dict(source.shapes)
        # Embedding tables are recognised by shape, since their names are part of what is tested.
        self._tables = {
            name
            for name, shape in self.shapes.items()
            if shape and _VOCABULARY < shape[0] in vocabularies and not re.search(r"\.\d+\.", name)
        }
        self.shapes |= {name: (_VOCABULARY, *self.shapes[name][1:]) for name in self._tables}

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        read = self._source.read
        # Encoded rows cannot be read singly.
        if name in self._tables and self._source.encoding(name):
            tensor = read(name)[:_VOCABULARY].clone()
        elif name in self._tables:  # a whole table can take gigabytes
            tensor = torch.stack([read(name, row) for row in range(_VOCABULARY)])
        else:
            tensor = read(name, index)
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor
