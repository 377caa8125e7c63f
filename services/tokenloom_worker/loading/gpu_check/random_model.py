"""Random weights for a config, which are made anew whenever one is read. Nothing is held.

transformers gets a short vocabulary, since a whole table in float32 can take 8 GiB. The tuned
decoder gets tables of the real size, in which those rows repeat, so it uses the real addresses.
"""

import copy
import zlib
from typing import Any

import torch

from tokenloom_worker.checkpoint.config import Kind, auto_class
from tokenloom_worker.checkpoint.tensors import PlainTensors
from tokenloom_worker.kernels.quantize import quantize
from tokenloom_worker.loading.gpu_check.trial import Trial

_DISTINCT_TOKENS = 2039  # prime, so an offset of whole tiles never lands on an equal row
# Matrices are scaled to keep their input's magnitude at any width, so one tolerance suits every
# model. The embeddings are small, since large ones would hide faults in attention's averages.
_TABLE_SPREAD = 0.1
_VECTOR_SPREAD = 0.1  # of biases around 0, and of norms' weights around 1


def with_short_vocabulary(config: Any) -> Any:
    text = (config := copy.deepcopy(config)).get_text_config(decoder=True)
    text.vocab_size, text.pad_token_id = min(text.vocab_size, _DISTINCT_TOKENS), None
    return config


class RandomTensors(PlainTensors):
    """Under transformers' names, in the host's memory as a checkpoint's would be."""

    def __init__(self, config: Any, trial: Trial, as_quantised: bool = False) -> None:
        """`as_quantised` rounds the values as int8 does, so that its loss counts as no error."""
        self._trial, self._as_quantised = trial, as_quantised
        with torch.device("meta"):
            outline = auto_class(config, Kind.CAUSAL).from_config(copy.deepcopy(config))
        weights = dict(outline.named_parameters())
        ends = outline.get_input_embeddings().weight, outline.get_output_embeddings().weight
        self._tables = {name for name, w in weights.items() if any(w is end for end in ends)}
        self.shapes = {name: tuple(weight.shape) for name, weight in weights.items()}

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        assert index is None  # only experts are stacked
        rows, *rest = self.shapes[name]
        if name in self._tables:
            distinct = self._draw(name, [min(rows, _DISTINCT_TOKENS), *rest], _TABLE_SPREAD)
            return distinct[torch.arange(rows) % len(distinct)]
        if rest:
            return self._draw(name, [rows, *rest], rest[-1] ** -0.5)
        return self._draw(name, [rows], _VECTOR_SPREAD, mean=float(not name.endswith("bias")))

    def same(self, first: str, second: str) -> bool:
        return first == second

    def _draw(self, name: str, shape: list[int], spread: float, mean: float = 0) -> torch.Tensor:
        """Draws on the card, since a CPU would need half a minute for large layers."""
        device, dtype = self._trial.device, self._trial.dtype
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=dtype, device=device)
        tensor.normal_(mean, spread, generator=generator)
        if self._as_quantised and len(shape) == 2:
            values, scales = quantize(tensor)
            tensor = (values * scales[..., None]).flatten(1)[:, : shape[1]].to(dtype)
        return tensor.cpu()
