"""Watches every module of a transformers model for large and non-finite values."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch


@dataclass
class Activations:
    peak: float = 0.0
    peak_place: str = ""
    first_non_finite: str = ""

    def note(self, place: str, value: Any) -> None:
        while isinstance(value, tuple) and value:
            value = value[0]
        if not (torch.is_tensor(value) and value.is_floating_point() and value.numel()):
            return
        largest = float(value.abs().max())
        if not math.isfinite(largest):
            self.first_non_finite = self.first_non_finite or place
        # The dtype's maximum comes from a mask.
        elif self.peak < largest < torch.finfo(value.dtype).max:
            self.peak, self.peak_place = largest, place


@contextmanager
def watching(model: Any) -> Iterator[Activations]:
    seen = Activations()

    def before(name: str, _: Any, inputs: Any) -> None:
        seen.note(f"the input of {name}", inputs)

    def after(name: str, _: Any, __: Any, output: Any) -> None:
        seen.note(name, output)

    with ExitStack() as hooks:
        for name, module in list(model.named_modules())[1:]:
            # Inputs too: a gated MLP's product, often the largest value, is no module's output.
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name)))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        yield seen
