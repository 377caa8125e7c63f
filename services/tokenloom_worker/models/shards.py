"""The part of a tuned decoder's weights that one of several ranks holds.

A matrix is split by its outputs, never along a sum. So each number is computed by one rank, just as
an unsplit model would compute it, and ranks only copy results to each other.
"""

from dataclasses import dataclass, replace

import torch

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.kernels.interface import Linear
from tokenloom_worker.kernels.quantize import BLOCK
from tokenloom_worker.models.spec import DecoderSpec


def check_heads(spec: DecoderSpec, count: int) -> None:
    first = next(spec.attentions())
    assert first.key
    queries, keys = first.query.outputs // first.head_dim, first.key.outputs // first.head_dim
    if queries % count == 0 == keys % count:
        return
    message = (
        f"--tensor-parallel {count} does not divide the model's {queries} attention heads "
        f"and {keys} key-value heads evenly"
    )
    fitting = [str(n) for n in range(2, keys + 1) if queries % n == 0 == keys % n]
    remedy = f"Use {' or '.join(fitting)}." if fitting else "It cannot be split: leave that out."
    raise Fault("serving path", message, remedy, SETUP)


@dataclass(frozen=True)
class Shard:
    """By default, the whole."""

    index: int = 0
    count: int = 1

    def width_of(self, whole: int) -> int:
        """Ranks exchange equal parts, so the last parts are filled up with zeros."""
        if self.count == 1:
            return whole
        width = -(-whole // self.count)
        return width + -width % BLOCK  # so that the embedding's int8 scales are those of the whole

    def outputs(self, linear: Linear) -> Linear:
        return self._rows(linear, self.width_of(len(linear.weight)))

    def heads(self, linear: Linear) -> Linear:
        return self._rows(linear, len(linear.weight) // self.count)

    def inputs(self, table: Linear) -> Linear:
        """For the embedding, whose inputs are the columns of the residual stream."""
        columns = table.weight.T
        return Linear(self._cut(columns, self.width_of(len(columns))).T)

    def _rows(self, linear: Linear, width: int) -> Linear:
        bias = None if linear.bias is None else self._cut(linear.bias, width)
        return replace(linear, weight=self._cut(linear.weight, width), bias=bias)

    def _cut(self, whole: torch.Tensor, width: int) -> torch.Tensor:
        own = whole[self.index * width :][:width]
        if len(own) == width:
            return own
        return torch.cat([own, own.new_zeros(width - len(own), *own.shape[1:])])
