"""Puts images' features into a transformers model's pass, which is otherwise given only text."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tokenloom_worker.prompt_images import PromptImages


class Stretch(NamedTuple):
    """Positions of one sequence, in a pass that lays such stretches end to end."""

    images: PromptImages | None
    start: int
    end: int


def position_ids(stretches: list[Stretch]) -> torch.Tensor:
    """[1, tokens], or [3, 1, tokens] if any sequence has coordinates."""
    if all(images is None or images.coordinates is None for images, _, _ in stretches):
        return torch.tensor([[p for _, start, end in stretches for p in range(start, end)]])
    rows: list[list[int]] = []
    for images, start, end in stretches:
        plain = ([position] * 3 for position in range(start, end))
        rows += images.coordinates_of(start, end) if images else plain
    return torch.tensor(rows).T[:, None]


@contextmanager
def showing(model: Any, stretches: Iterable[Stretch], ids: torch.Tensor) -> Iterator[None]:
    """For one pass over `ids`, which is [1, tokens]. Changes the ids of the images' tokens."""
    rows: list[int] = []
    parts, row = [], 0
    for images, start, end in stretches:
        for first, features, _ in images.rows(start, end) if images else ():
            assert images
            rows += (own := range(row + first, row + first + len(features)))
            ids[0, own.start : own.stop] = images.filler_id
            parts.append(features)
        row += end - start
    with ExitStack() as hooks:
        if rows:
            index = torch.tensor(rows, device=ids.device)
            embeddings, *added = torch.from_numpy(np.concatenate(parts)).to(ids.device).unbind(1)
            replace = partial(_amend, torch.Tensor.index_copy, index, embeddings)
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(replace))
            for layer, own_features in enumerate(added):
                add = partial(_amend, torch.Tensor.index_add, index, own_features)
                hooks.enter_context(model.get_decoder().layers[layer].register_forward_hook(add))
        yield


def _amend(how: Any, index: torch.Tensor, features: torch.Tensor, *call: Any) -> Any:
    output = call[-1]
    # Some models also look a single token up, to compare embeddings with it.
    return how(output, 1, index, features[None].to(output.dtype)) if output.dim() == 3 else output
