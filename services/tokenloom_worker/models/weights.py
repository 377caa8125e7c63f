"""A DecoderSpec's tensors in a source: which stored tensor is which, and what is wrong."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tokenloom_service.findings import Finding
from tokenloom_worker.checkpoint import mismatches
from tokenloom_worker.checkpoint.tensors import TensorSource
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Linear, Norm
from tokenloom_worker.models.layout import Layout, Place
from tokenloom_worker.models.spec import DecoderSpec, LinearSpec, NormSpec, Precision, TensorSpec


class DecoderWeights:
    """Each tensor is read when it is asked for, and rounded to `dtype`.

    With `keeps_encodings`, a matrix that the source has quantised stays as it is.
    """

    def __init__(
        self,
        spec: DecoderSpec,
        source: TensorSource,
        dtype: torch.dtype,
        format_of: Callable[[LinearSpec], WeightFormat],
        keeps_encodings: bool = False,
    ) -> None:
        self.spec, self.dtype = spec, dtype
        self._source, self._chosen_format = source, format_of
        self._layout = layout = Layout(spec, source.shapes)
        found = {name: layout.find(name) for name in layout.wanted}
        table, head = f"{spec.embedding.name}.weight", f"{spec.head.name}.weight"
        if spec.tied:  # either of the two may stand for both
            found[table], found[head] = found[table] or found[head], found[head] or found[table]
        self.stored_names = {name: stored for name, stored in found.items() if stored}
        self.tied = spec.tied and source.same(found[table], found[head])
        # An expert's gate and up projections are one entry of a stack, which is read only once.
        self._half_read: dict[tuple[str, int | None], torch.Tensor] = {}
        self._reads_left: Counter[str] = Counter()
        for name, stored in self.stored_names.items():
            self._reads_left[stored] += layout.uses[name]
        self._kept = self._encoded_matrices() if keeps_encodings else {}
        # Every packed matrix and small tensor passes through this, with a name and a way to make
        # it. The weight cache puts its own function here.
        self.part: Callable[[object, Callable[[], Any]], Any] = lambda _, make: make()

    def keeps(self, spec: LinearSpec) -> bool:
        return spec in self._kept

    def format_of(self, spec: LinearSpec) -> WeightFormat:
        if spec in self._kept:
            return self._kept[spec]
        if spec.precision == Precision.ANY:
            return self._chosen_format(spec)
        return WeightFormat.of(self._dtype_of(spec))

    def shared_format(self, *specs: LinearSpec) -> WeightFormat:
        """For those of the matrices that are not kept, when one product multiplies them all."""
        formats = {self.format_of(spec) for spec in specs if spec not in self._kept}
        return formats.pop() if len(formats) == 1 else WeightFormat.FLOAT32

    def linear(self, spec: LinearSpec) -> Linear:
        dtype, (matrix, *biases) = self._dtype_of(spec), self._layout.places(spec)
        bias = self._read(*biases).to(dtype) if biases else None
        if spec not in self._kept:
            return Linear(self._read(matrix).to(dtype), bias)
        encoded = self._source.read_encoded(self.stored_names[matrix.name], matrix.entry)
        blocks = matrix._replace(transposed=False).cut(encoded.blocks)
        return Linear(blocks, bias, self._kept[spec], encoded.order)

    def widened(self, spec: LinearSpec) -> torch.Tensor:
        """The weights that `linear` stands for, with nothing rounded."""
        return self._read(self._layout.places(spec)[0])

    def norm(self, spec: NormSpec) -> Norm:
        def read() -> torch.Tensor:
            places = self._layout.places(spec)
            return self._read(*places).to(self.dtype).float() if places else torch.ones(spec.width)

        weight = self.part(spec, read)
        return Norm(weight + spec.offset if spec.offset else weight, spec.epsilon)

    def tensor(self, spec: TensorSpec) -> torch.Tensor:
        def read() -> torch.Tensor:
            return self._read(*self._layout.places(spec)).to(torch.float32, copy=True)

        tensor: torch.Tensor = self.part(spec, read)
        return tensor

    def distinct_matrices(self) -> Iterator[LinearSpec]:
        """Without a head that is tied to the embedding."""
        return (m for m in self.spec.matrices() if not (self.tied and m is self.spec.head))

    def packed_bytes(self) -> int:
        """The memory that the matrices take once they are packed."""
        matrices = self.distinct_matrices()
        return int(sum(m.outputs * m.inputs * self.format_of(m).weight_bytes for m in matrices))

    def findings(self) -> list[Finding]:
        """What the names and shapes show."""
        shapes = {name: self._source.shapes[stored] for name, stored in self.stored_names.items()}
        used, wanted = set(self.stored_names.values()), self._layout.wanted
        ignored = tuple(n for name in self.spec.ignored for n in self._layout.spellings(name))
        # A tensor that is left over among the layers would have changed the answer.
        stack = self.spec.layers[0].attention.output.name.partition(".0.")[0] + "."
        findings = mismatches.of_tensors(
            stacks=self._layout.spellings(stack),
            missing=[name for name in wanted if name not in shapes],
            misshapen=[(n, s, wanted[n]) for n, s in shapes.items() if s != wanted[n]],
            left_over=[n for n in self._source.shapes if not (n in used or n.startswith(ignored))],
        )
        return findings or ([mismatches.TIE_CONFLICT] if self.spec.tied and not self.tied else [])

    def _encoded_matrices(self) -> dict[LinearSpec, WeightFormat]:
        kept = {}
        for matrix in (m for m in self.spec.matrices() if m.precision == Precision.ANY):
            name = self.stored_names.get(self._layout.places(matrix)[0].name)
            if name and (encoding := self._source.encoding(name)):
                kept[matrix] = WeightFormat.named(encoding.label)
        for moe in self.spec.mixtures():  # one product serves all of a layer's experts
            gated = [matrix for expert in moe.experts for matrix in (expert.gate, expert.up)]
            for alike in (gated, [expert.down for expert in moe.experts]):
                for matrix in alike if len(set(map(kept.get, alike))) > 1 else ():
                    kept.pop(matrix, None)
        return kept

    def _dtype_of(self, spec: LinearSpec) -> torch.dtype:
        return torch.float32 if spec.precision == Precision.FLOAT32 else self.dtype

    def _read(self, place: Place) -> torch.Tensor:
        name = self.stored_names[place.name]
        stored = self._half_read.pop((name, place.entry), None)
        if stored is None:
            stored = self._source.read(name, place.entry)
            if place.entry is not None and place.rows and stored.dim() == 2:
                self._half_read = {(name, place.entry): stored}
        self._reads_left[name] -= 1
        if not self._reads_left[name]:
            self._source.release(name)
        return place.cut(stored)
