"""Which of a GGUF model's weights stay as they are stored, and what the user is told about it."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from tokenloom_service.findings import CHECKPOINT, Finding
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.models.layout import Layout
from tokenloom_worker.models.spec import DecoderSpec, LinearSpec
from tokenloom_worker.models.weights import DecoderWeights

if TYPE_CHECKING:
    from tokenloom_worker.checkpoint.gguf.header import GgufTensor
    from tokenloom_worker.checkpoint.gguf.model import GgufModel


def weights_as_stored(model: "GgufModel", spec: DecoderSpec) -> DecoderWeights:
    """In float32, as a file's norms and routers are, so that only widened matrices are rounded."""
    source, widened = model.source(encoded=True), model.dtype
    layout = Layout(spec, source.shapes)

    def in_floats(matrix: LinearSpec) -> WeightFormat:
        own = spec.embedding if spec.tied and matrix is spec.head else matrix
        parts = model.parts.get(layout.find(layout.places(own)[0].name), ())
        dtypes = {part.dtype or widened for part in parts}
        return WeightFormat.of(dtypes.pop() if len(dtypes) == 1 else torch.float32)

    return DecoderWeights(spec, source, torch.float32, in_floats, keeps_encodings=True)


def widening(model: "GgufModel", backend: str, form: str, as_stored: bool = False) -> str:
    """Which quantised weights become `form` or another encoding, in words. Empty if none do."""
    source = model.source(encoded=as_stored)
    widened: dict[str, set[GgufTensor]] = {}
    for name, parts in model.parts.items():
        held = encoding.label if (encoding := source.encoding(name)) else form
        for part in parts:
            if not part.dtype and part.type.name != held:
                widened.setdefault(held, set()).add(part)
    clauses = [f"{_amount(parts)} to {held}" for held, parts in sorted(widened.items())]
    return f"{backend} widens {', and '.join(clauses)}" if clauses else ""


def _amount(parts: set["GgufTensor"]) -> str:
    *others, last = sorted({part.type.name for part in parts})
    types = f"{', '.join(others)} and {last}" if others else last
    return f"{sum(part.nbytes for part in parts) / 2**30:.3g} GiB of {types} weights"


def review(model: "GgufModel", findings: list[Finding]) -> list[Finding]:
    """Names the file that was chosen, and rewords what was written for a folder's files."""
    more = f" and {rest} more" if (rest := len(model.paths) - 1) else ""
    chosen = Finding("files", f"the model is {model.label}, from {model.path}{more}")
    return [chosen, *map(_reworded, findings)]


def _reworded(finding: Finding) -> Finding:
    if finding.check == "weights" and finding.blame == CHECKPOINT:
        message = finding.message.replace("config.json", "the file's metadata")
        return replace(finding, message=message, remedy="Download it again, or convert it again.")
    if finding.check == "config":
        message = finding.message.replace("generation_config.json", "the file's metadata")
        return replace(finding, message=message)
    if finding.check == "end tokens":
        return replace(finding, remedy="Set tokenizer.ggml.eos_token_id, with gguf-new-metadata.")
    return finding
