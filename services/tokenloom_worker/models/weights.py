"""A DecoderSpec's tensors in a source: which stored tensor is which, and what is wrong."""

from collections.abc import Callable

import torch

from tokenloom_service.findings import Finding
from tokenloom_worker.checkpoint import mismatches
from tokenloom_worker.checkpoint.tensors import TensorSource
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Linear, Norm
from tokenloom_worker.models.spec import DecoderSpec, LinearSpec, NormSpec, TensorSpec


class DecoderWeights:
    """Holds no tensor. Each is read when it is asked for, and rounded to `dtype`.

    Matrices that are multiplied together, as a layer's query, key and value are, get the first
    one's format.
    """

    def __init__(
        self,
        spec: DecoderSpec,
        source: TensorSource,
        dtype: torch.dtype,
        format_of: Callable[[LinearSpec], WeightFormat],
    ) -> None:
        self.spec, self.dtype, self.format_of = spec, dtype, format_of
        self._source = source
        self._wanted = spec.tensor_shapes()
        found = {name: self._find(name) for name in self._wanted}
        table, head = f"{spec.embedding.name}.weight", f"{spec.head.name}.weight"
        if spec.tied:  # either of the two may stand for both
            found[table], found[head] = found[table] or found[head], found[head] or found[table]
        self.stored_names = {name: stored for name, stored in found.items() if stored}
        self.tied = spec.tied and source.same(found[table], found[head])

    def linear(self, spec: LinearSpec) -> Linear:
        weight = self._read(f"{spec.name}.weight")
        return Linear(weight, self._read(f"{spec.name}.bias") if spec.bias else None)

    def norm(self, spec: NormSpec) -> Norm:
        weight = self._read(f"{spec.name}.weight").float() if spec.name else torch.ones(spec.width)
        return Norm(weight + spec.offset if spec.offset else weight, spec.epsilon)

    def tensor(self, spec: TensorSpec) -> torch.Tensor:
        return self._source.read(self.stored_names[spec.name]).to(torch.float32, copy=True)

    def packed_bytes(self) -> int:
        """The memory that the matrices take once they are packed."""
        matrices = (m for m in self.spec.matrices() if not (self.tied and m is self.spec.head))
        return int(sum(m.outputs * m.inputs * self.format_of(m).weight_bytes for m in matrices))

    def findings(self) -> list[Finding]:
        """What the names and shapes show."""
        shapes = {name: self._source.shapes[stored] for name, stored in self.stored_names.items()}
        used = set(self.stored_names.values())
        # A tensor that is left over among the layers would have changed the answer.
        stack = self.spec.layers[0].attention.output.name.partition(".0.")[0] + "."
        findings = mismatches.of_tensors(
            stacks=self._spellings(stack),
            missing=[name for name in self._wanted if name not in shapes],
            misshapen=[(n, s, self._wanted[n]) for n, s in shapes.items() if s != self._wanted[n]],
            left_over=[name for name in self._source.shapes if name not in used],
        )
        return findings or ([mismatches.TIE_CONFLICT] if self.spec.tied and not self.tied else [])

    def _spellings(self, name: str) -> list[str]:
        aliases = ((ours, theirs) for ours, theirs in self.spec.aliases if name.startswith(ours))
        return [name, *(theirs + name.removeprefix(ours) for ours, theirs in aliases)]

    def _find(self, name: str) -> str:
        return next((n for n in self._spellings(name) if n in self._source.shapes), "")

    def _read(self, name: str) -> torch.Tensor:
        return self._source.read(self.stored_names[name]).to(self.dtype)
