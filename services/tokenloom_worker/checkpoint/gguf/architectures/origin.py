"""Where in a GGUF file one of transformers' tensors is, and what the converter did to it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.gguf.architectures.header import CONVERT_AGAIN


@dataclass(frozen=True, slots=True)
class Origin:
    """The fields are steps, applied in order. In a stack of experts, they apply to each entry."""

    names: tuple[str, ...]  # of the stored tensors, whose rows are concatenated
    shape: tuple[int, ...]  # of the result, or of one entry of it
    entries: int | None = None  # if the result is a stack
    entry: int | None = None  # if the result is one entry of a stored stack
    rows: torch.Tensor | None = None  # row i of the result is stored row rows[i]
    order: torch.Tensor | None = None  # stored column i is column order[i] of the result
    undo: Callable[[torch.Tensor], torch.Tensor] | None = None  # applied to each value
    transposed: bool = False

    def split(self, *sizes: int, groups: int = 1) -> list["Origin"]:
        """An origin for each of `sizes`. Every group of rows holds the parts in that order."""
        rows = self._rows(groups * sum(sizes)).view(groups, -1)
        return [self.of_rows(part.flatten()) for part in rows.split(sizes, dim=1)]

    def swap_rows(self, outer: int, first: int, second: int, inner: int, skip: int = 0) -> "Origin":
        """Views the rows after `skip` as [outer, first, second, inner]. Swaps the middle axes."""
        rows = self._rows(skip + outer * first * second * inner)
        moved = rows[skip:].view(outer, first, second, inner).transpose(1, 2)
        return self.of_rows(torch.cat([rows[:skip], moved.flatten()]))

    def swap_columns(self, first: int, second: int, inner: int) -> "Origin":
        """Views the columns as [first, second, inner], and swaps the first two axes."""
        if self.shape[1:] != (count := first * second * inner,):
            raise self._misshapen(f"{count} columns")
        order = torch.arange(count).view(second, first, inner).transpose(0, 1)
        return replace(self, order=order.flatten())

    def of_rows(self, rows: torch.Tensor) -> "Origin":
        return replace(self, rows=rows, shape=(len(rows), *self.shape[1:]))

    def reshape(self, *shape: int) -> "Origin":
        if math.prod(shape) != math.prod(self.shape):
            raise self._misshapen(f"the shape {list(shape)}")
        return replace(self, shape=shape)

    def _rows(self, count: int) -> torch.Tensor:
        if self.shape[:1] != (count,):
            raise self._misshapen(f"{count} rows")
        return torch.arange(count) if self.rows is None else self.rows

    def _misshapen(self, wanted: str) -> Fault:
        found = f"{' with '.join(self.names)} has the shape {list(self.shape)}"
        return Fault(
            "weights", f"{found}, but the GGUF file's metadata needs {wanted}", CONVERT_AGAIN
        )


def joined(parts: Sequence[Origin]) -> Origin:
    """Concatenates the rows of whole stored tensors."""
    names = tuple(name for part in parts for name in part.names)
    if len({(part.entries, part.shape[1:]) for part in parts}) > 1:
        message = f"the shapes of {' and '.join(names)} in the GGUF file do not fit each other"
        raise Fault("weights", message, CONVERT_AGAIN)
    rows = sum(part.shape[0] for part in parts)
    return Origin(names, (rows, *parts[0].shape[1:]), parts[0].entries)
