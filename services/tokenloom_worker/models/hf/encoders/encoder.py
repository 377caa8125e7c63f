"""Embeds whole inputs with an encoder, tuned or in transformers, and pools its output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.batch import Floats, PromptedIds
from tokenloom_worker.models.encoder import Batch, TunedEncoder
from tokenloom_worker.models.hf.torch_step import joined, torch_step


def _weighted_mean(states: Tensor, skipped: int) -> Tensor:
    weights = torch.arange(skipped + 1, skipped + len(states) + 1, dtype=states.dtype)
    return weights @ states / weights.sum()


# Each takes one input's [tokens, width], and the number of tokens left out before them.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(dim=0),
    "mean": lambda states, _: states.mean(dim=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(dim=0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


def normalize(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1)


def padded(rows: Batch, pad: int = 0) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[pad] * (longest - len(row))] for row in rows])


@dataclass(frozen=True)
class Encoder:
    """The defaults are the mean at unit length."""

    module: Any
    poolings: Sequence[str] = ("mean",)
    after_pooling: Sequence[Callable[[Tensor], Tensor]] = (normalize,)
    lower_case: bool = False
    dimensions: int | None = None  # keeps only the first so many
    tuned: TunedEncoder | None = None  # runs in place of `module`
    token_types: Callable[[Sequence[int]], list[int]] | None = None  # for a model that reads pairs

    @property
    def unit_length(self) -> bool:
        return normalize in self.after_pooling[-1:]

    def embed(self, inputs: Sequence[Sequence[int]]) -> Floats:
        """[inputs, dimensions]"""
        unpooled = [ids.unpooled if isinstance(ids, PromptedIds) else 0 for ids in inputs]
        first_only = set(self.poolings) == {"cls"} and not any(unpooled)
        states = self.states(inputs, self.types_of(inputs), first_only)
        with torch_step():  # pooling is left to the CPU
            vectors = torch.stack([*map(self._pool, states, unpooled)])
            for step in self.after_pooling:
                vectors = step(vectors)
            return joined([vectors[:, : self.dimensions]])

    def types_of(self, inputs: Batch) -> Batch | None:
        return [*map(self.token_types, inputs)] if self.token_types else None

    def states(
        self, inputs: Batch, token_types: Batch | None = None, first_only: bool = False
    ) -> list[Tensor]:
        """Each input's last hidden states: [tokens, width], or with `first_only` [1, width]."""
        if self.tuned:
            return self.tuned.states(inputs, token_types, first_only)
        # Padding is masked and comes last, so any id will do, and no pad token is needed.
        masks = [[1] * len(ids) for ids in inputs]
        given = {"input_ids": inputs, "attention_mask": masks, "token_type_ids": token_types}
        device = next(self.module.parameters()).device
        with torch_step(device):
            tensors = {name: padded(rows).to(device) for name, rows in given.items() if rows}
            states = self.module(**tensors)[0].float().cpu()
            return [states[i, : 1 if first_only else len(ids)] for i, ids in enumerate(inputs)]

    def _pool(self, states: Tensor, unpooled: int) -> Tensor:
        skipped = min(unpooled, len(states) - 1)
        return torch.cat([POOLINGS[name](states[skipped:], skipped) for name in self.poolings])
