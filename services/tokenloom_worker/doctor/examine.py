"""The order of the checks. Each part of the evidence is reported as soon as it is known."""

import gc
from collections.abc import Generator, Iterator
from dataclasses import replace

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker.checkpoint.config import Kind, is_classifier, read_config
from tokenloom_worker.checkpoint.faults import blaming, explaining, refuse_pointers
from tokenloom_worker.checkpoint.files import WeightFiles
from tokenloom_worker.checkpoint.gguf.opening import open_gguf
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.quant.four_bit import Packing
from tokenloom_worker.checkpoint.stored import StoredModel
from tokenloom_worker.doctor import serving
from tokenloom_worker.doctor.prompt import check_prompt
from tokenloom_worker.doctor.reference import Reference, judge, run_reference
from tokenloom_worker.loading import sizing
from tokenloom_worker.loading.checkpoint import (
    Checkpoint,
    Location,
    dtype_name,
    locate,
    open_checkpoint,
    place,
)
from tokenloom_worker.loading.gpu_check import check as gpu_check
from tokenloom_worker.loading.layer_check import check as layer_check
from tokenloom_worker.loading.load import serve_checkpoint
from tokenloom_worker.loading.vision import finding_on
from tokenloom_worker.resources import GIB
from tokenloom_worker.settings import WorkerSettings

_NOT_COMPARED = "it is not compared with plain transformers"


def examine(settings: WorkerSettings) -> Iterator[Finding]:
    try:
        placement = place(unsplit := replace(settings, tensor_parallel=1))
        yield from filter(None, [placement.warning])
        location = locate(unsplit, placement)
        if warning := _why_no_reference(location, settings.trust_remote_code):
            yield warning
            with explaining("serving path", "serving it"):
                yield from _as_served(settings, None)
            return
        with explaining("activations", "examining it in plain transformers"):
            reference = yield from _in_transformers(unsplit, location)
        if reference:
            gc.collect()  # the weights must not be held twice
            with explaining("serving path", "serving a model that plain transformers can run"):
                yield from _as_served(settings, reference)
    except Fault as fault:
        yield fault.finding


@explaining("files", "opening the checkpoint")
def _why_no_reference(location: Location, trust: bool) -> Finding | None:
    """The tuned decoder serves quantised weights that transformers cannot read, or cannot fit.

    A card serves weights that do not fit in the host, where the reference runs.
    """
    source, start = location.source, _NOT_COMPARED
    on_gpu = location.placement.on_gpu
    if source.is_gguf:
        model = open_gguf(source.folder)
        size = model.bytes_in(model.dtype) if model.is_quantised or on_gpu else 0
    else:
        refuse_pointers(source.folder / "config.json")
        config = read_config(source.folder, trust)
        if on_gpu and not quantised.method_of(config):
            weights = WeightFiles(source.folder)
            return _unless_it_fits(weights.bytes_in(weights.dtype))
        if on_gpu or not quantised.has_kernels(config):
            return None
        if quantised.packing_of(config) is Packing.COMPRESSED and quantised.reorders_inputs(config):
            return Finding("activations", f"{start}, whose loader may not take reordered inputs")
        if absent := quantised.lacked_packages(config):
            remedy = f"For that, run `pip install {' '.join(absent)}`."
            return Finding("activations", f"{start}, which needs {' and '.join(absent)}", remedy)
        files = [WeightFiles(source.folder)]
        size = StoredModel(source, config, Kind.CAUSAL, files, None, trust).whole_bytes
    return _unless_it_fits(size)


def _unless_it_fits(size: int) -> Finding | None:
    if not size or sizing.fits_in_memory(size):
        return None
    message = f"{_NOT_COMPARED}, in which it takes {size / GIB:.3g} GiB"
    return Finding("activations", message, "For that comparison, use a machine with more memory.")


def _in_transformers(
    settings: WorkerSettings, location: Location
) -> Generator[Finding, None, Reference | None]:
    """Returns nothing if there is a fault."""
    checkpoint = open_checkpoint(settings, location, as_reference=True)
    yield _summary(checkpoint)
    if not any(f.blame and f.check in ("weights", "adapter") for f in checkpoint.findings):
        yield Finding("weights", "no tensor is missing, misshapen, NaN or infinite")
    yield from checkpoint.findings
    if checkpoint.text.chat_format:
        yield from check_prompt(checkpoint)
    if any(f.blame and f.check == "tokenizer" for f in checkpoint.findings):
        return None
    with blaming("activations", "it in plain transformers", "Check its config.json."):
        reference = run_reference(checkpoint, settings.max_model_len)
    yield from (verdicts := judge(reference))
    return None if any(f.blame for f in (*checkpoint.findings, *verdicts)) else reference


def _as_served(settings: WorkerSettings, reference: Reference | None) -> Iterator[Finding]:
    """A reference shows that the checkpoint works, so any fault from here on is the set-up's."""
    checkpoint = open_checkpoint(settings, locate(settings, place(settings)), afresh=True)
    # The reference has reported on the other checks. Of a GGUF model, it widened more weights.
    anew = [layer_check.CHECK, gpu_check.CHECK, *(["weights"] if checkpoint.stored.gguf else [])]
    yield from (
        f for f in checkpoint.findings if not f.blame and (f.check in anew or not reference)
    )
    if faults := [finding for finding in checkpoint.findings if finding.blame]:
        yield from faults
        return
    if not reference:
        yield from check_prompt(checkpoint) if checkpoint.text.chat_format else ()
    try:
        model = serve_checkpoint(checkpoint, settings)
    except Fault as fault:
        if not reference:
            raise
        raise Fault("serving path", fault.finding.message, fault.finding.remedy, SETUP) from fault
    info = model.info
    size = f"with {info.dtype} weights and a context of {info.context_length} tokens"
    yield Finding("serving path", f"it runs {size}, on {model.backend.description}")
    yield from filter(None, [finding_on(model.backend.vision, model.backend.why_no_images)])
    if reference:
        yield serving.compare(model, reference)
    if model.backend.network and model.chat_format and not model.scoring:
        prompt = reference.prompt if reference else model.chat_format.example_ids
        yield serving.ends_its_turn(model, prompt[1 - info.context_length :])


def _summary(checkpoint: Checkpoint) -> Finding:
    source, model = checkpoint.source, checkpoint.model
    adapter = f", with the adapter in {source.adapter}" if source.adapter else ""
    stored = checkpoint.stored
    form = quantised.method_of(stored.config) or dtype_name(stored.files[0].dtype)
    form = stored.gguf.label if stored.gguf else form
    kind = "classifier" if is_classifier(checkpoint.config) else checkpoint.kind.value
    return Finding(
        "files",
        f"{model.config.model_type} ({kind}), {model.num_parameters():,} "
        f"parameters stored as {form} in {source.folder}{adapter}",
    )
