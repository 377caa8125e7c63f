"""Which of a GGUF model's weights stay as they are stored, and what the user is told of the rest."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from tokenloom_service.findings import CHECKPOINT, Finding
from tokenloom_worker.checkpoint.gguf.file import FLOATS
from tokenloom_worker.checkpoint.gguf.model import GgufModel
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.models.layout import Layout
from tokenloom_worker.models.spec import DecoderSpec, LinearSpec
from tokenloom_worker.models.weights import DecoderWeights

_MIB = 2**20


def weights_as_stored(model: GgufModel, spec: DecoderSpec) -> DecoderWeights:
    """In float32, as a file's norms and routers are, so that only widened matrices are rounded."""
    source = model.source(encoded=True)
    return DecoderWeights(spec, source, torch.float32, _float_formats(model, spec))


def widening(model: GgufModel, form: str, as_stored: bool) -> str:
    """Which quantised weights become `form`, in words. Empty if none do."""
    source = model.source(encoded=as_stored)
    widened = {
        part
        for name, parts in model.parts.items()
        for part in parts
        if part.type not in FLOATS and not source.encoding(name)
    }
    if not widened:
        return ""
    *others, last = sorted({part.type.name for part in widened})
    types = f"{', '.join(others)} and {last}" if others else last
    stored = f"{sum(part.nbytes for part in widened) / _MIB:,.0f} MiB"
    if not as_stored:
        return f"{stored} of {types} weights become {form}"
    grown = sum(math.prod(part.shape) for part in widened) * model.dtype.itemsize
    return f"no kernel takes {stored} of {types} weights, which become {grown / _MIB:,.0f} MiB of {form}"


def reworded(finding: Finding) -> Finding:
    """For a finding that was written for a folder's files."""
    if finding.check == "weights" and finding.blame == CHECKPOINT:
        message = finding.message.replace("config.json", "the file's metadata")
        return replace(finding, message=message, remedy="Download it again, or convert it again.")
    if finding.check == "end tokens":
        return replace(finding, remedy="Set tokenizer.ggml.eos_token_id, with gguf-new-metadata.")
    return finding


def _float_formats(model: GgufModel, spec: DecoderSpec) -> Callable[[LinearSpec], WeightFormat]:
    layout = Layout(spec, {name: tuple(tensor.shape) for name, tensor in model.tensors.items()})
    usual = model.dtype

    def format_of(matrix: LinearSpec) -> WeightFormat:
        tied = spec.tied and matrix is spec.head
        name = layout.find(layout.places(spec.embedding if tied else matrix)[0].name)
        types = {FLOATS.get(part.type, usual) for part in model.parts.get(name, ())}
        return WeightFormat.of(types.pop() if len(types) == 1 else torch.float32)

    return format_of
