"""Where each of a DecoderSpec's tensors lies among a checkpoint's, which may fuse or stack them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from tokenloom_worker.models.spec import (
    DecoderSpec,
    FusedRows,
    LinearSpec,
    NormSpec,
    Stack,
    TensorSpec,
)

_STRIP_COLUMNS = 128


class Place(NamedTuple):
    name: str  # of the whole tensor, as the spec spells it
    shape: tuple[int, ...]  # that the whole tensor must have
    entry: int | None = None  # of a stack
    rows: FusedRows | None = None
    transposed: bool = False

    def cut(self, stored: torch.Tensor) -> torch.Tensor:
        """Takes the whole tensor, or its entry of a stack."""
        tensor = stored.T if self.transposed else stored
        if self.rows is None:
            return _row_major(tensor) if self.transposed else tensor
        groups = tensor.unflatten(0, (self.rows.groups, -1))
        parts = [groups[:, start:end].flatten(0, 1) for start, end in self.rows.spans]
        return _row_major(parts[0]) if self.transposed and len(parts) == 1 else torch.cat(parts)


def _row_major(matrix: torch.Tensor) -> torch.Tensor:
    """May be `matrix` itself. Copied whole, a transposed matrix would miss the cache each time."""
    if matrix.stride(1) == 1:
        return matrix
    copy = matrix.new_empty(matrix.shape)
    for start in range(0, matrix.shape[1], _STRIP_COLUMNS):
        copy[:, start : start + _STRIP_COLUMNS] = matrix[:, start : start + _STRIP_COLUMNS]
    return copy


class Layout:
    """Reads only names and shapes."""

    def __init__(self, spec: DecoderSpec, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._spec, self._shapes = spec, shapes
        self._found: dict[str, str] = {}
        leaves = list(spec.leaves())
        # If the experts are missing, this decides under which names they are reported.
        firsts = (m for m in leaves if isinstance(m, LinearSpec) and m.stacked and not m.stacked[1])
        self._one_by_one = any(self.find(f"{first.name}.weight") for first in firsts)
        places = [place for leaf in leaves for place in self.places(leaf)]
        self.wanted = {place.name: place.shape for place in places}
        self.uses = Counter(place.name for place in places)

    def places(self, leaf: LinearSpec | NormSpec | TensorSpec) -> list[Place]:
        """The weight's place, then the bias's if there is a bias."""
        if isinstance(leaf, TensorSpec):
            return [Place(leaf.name, leaf.shape)]
        if isinstance(leaf, NormSpec):
            return [Place(f"{leaf.name}.{leaf.suffix}", (leaf.width,))] if leaf.name else []
        if leaf.stacked and (self.find(leaf.stacked[0].name) or not self._one_by_one):
            return self._in_stack(leaf, *leaf.stacked)
        total = leaf.rows.total if leaf.rows else leaf.outputs
        weight = Place(f"{leaf.name}.weight", (total, leaf.inputs), None, leaf.rows)
        if not leaf.bias:
            return [weight]
        return [weight, Place(f"{leaf.name}.bias", (total,), None, leaf.rows)]

    def find(self, name: str) -> str:
        """The name under which the tensor is stored, or ""."""
        if name in self._shapes:
            return name
        if name not in self._found:
            self._found[name] = next(filter(self._shapes.__contains__, self.spellings(name)), "")
        return self._found[name]

    def spellings(self, name: str) -> Iterator[str]:
        for renamed in (name, *(name.replace(*rename) for rename in self._spec.renames)):
            yield renamed
            for ours, theirs in self._spec.aliases:
                if renamed.startswith(ours):
                    yield theirs + renamed.removeprefix(ours)

    def _in_stack(self, matrix: LinearSpec, stack: Stack, index: int) -> list[Place]:
        total = stack.rows.total if stack.rows else matrix.outputs
        plain, swapped = (stack.count, total, matrix.inputs), (stack.count, matrix.inputs, total)
        transposed = stack.transposed
        if transposed is None:
            transposed = self._shapes.get(self.find(stack.name)) == swapped != plain
        weight = Place(stack.name, swapped if transposed else plain, index, stack.rows, transposed)
        if not matrix.bias:
            return [weight]
        return [weight, Place(f"{stack.name}_bias", (stack.count, total), index, stack.rows)]
