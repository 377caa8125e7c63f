"""Where LoRA adapters meet the tuned decoder."""

from collections.abc import Collection, Mapping

import numpy as np

from tokenloom_worker.checkpoint.lora.files import Pair, Shapes, bare_name, may_be_adapted
from tokenloom_worker.kernels.cpu.adapter import PackedAdapter
from tokenloom_worker.models.spec import DecoderSpec, FusedRows, LinearSpec


def adaptable_shapes(spec: DecoderSpec) -> Shapes:
    return {
        bare_name(m.name): (m.rows.total if m.rows else m.outputs, m.inputs)
        for m in _adaptable(spec)
    }


class Targets:
    """The projections that any of a worker's adapters changes. Only they get the operation."""

    def __init__(self, spec: DecoderSpec, modules: Collection[str], most_rank: int) -> None:
        chosen = dict.fromkeys(m for m in _adaptable(spec) if bare_name(m.name) in modules)
        self.numbers = {matrix: number for number, matrix in enumerate(chosen)}
        self.most_rank = most_rank

    def load(self, pairs: Mapping[str, Pair]) -> PackedAdapter:
        by_number = {
            number: _own_rows(pair, matrix.rows) if matrix.rows else pair
            for matrix, number in self.numbers.items()
            if (pair := pairs.get(bare_name(matrix.name)))
        }
        adapter = PackedAdapter(by_number, len(self.numbers))
        assert adapter.rank <= self.most_rank  # which sized the kernel's scratch
        return adapter


def _adaptable(spec: DecoderSpec) -> list[LinearSpec]:
    tables = (spec.embedding, spec.head, spec.layer_inputs and spec.layer_inputs.embedding)
    return [m for m in spec.matrices() if may_be_adapted(m.name) and m not in tables]


def _own_rows(pair: Pair, rows: FusedRows) -> Pair:
    groups = np.arange(rows.total).reshape(rows.groups, -1)
    own = np.concatenate([groups[:, start:end].ravel() for start, end in rows.spans])
    return pair._replace(b=pair.b._replace(bits=pair.b.bits[own]))
