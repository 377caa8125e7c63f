"""The order of the checks. Each part of the evidence is reported as soon as it is known."""

import gc
from collections.abc import Generator, Iterator
from dataclasses import replace

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker.checkpoint.config import read_config
from tokenloom_worker.checkpoint.faults import blaming, explaining, refuse_pointers
from tokenloom_worker.checkpoint.gguf.opening import open_gguf
from tokenloom_worker.checkpoint.quant import quantised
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
)
from tokenloom_worker.loading.layer_check import check as layer_check
from tokenloom_worker.loading.load import serve_checkpoint
from tokenloom_worker.resources import GIB
from tokenloom_worker.settings import WorkerSettings


def examine(settings: WorkerSettings) -> Iterator[Finding]:
    try:
        location = locate(unsplit := replace(settings, tensor_parallel=1))
        if warning := _too_large_to_widen(location) or _needs_packages(location, settings):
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
def _too_large_to_widen(location: Location) -> Finding | None:
    """A quantised GGUF model may be served in a quarter of the memory that transformers needs."""
    if not location.source.is_gguf or not (model := open_gguf(location.source.folder)).is_quantised:
        return None
    if sizing.fits_in_memory(size := model.bytes_in(model.dtype)):
        return None
    message = f"it is not compared with plain transformers, in which it takes {size / GIB:.3g} GiB"
    return Finding("activations", message, "For that comparison, use a machine with more memory.")


@explaining("files", "opening the checkpoint")
def _needs_packages(location: Location, settings: WorkerSettings) -> Finding | None:
    """The tuned decoder reads 4-bit checkpoints that transformers alone cannot."""
    if location.source.is_gguf:
        return None
    refuse_pointers(location.source.folder / "config.json")
    config = read_config(location.source.folder, settings.trust_remote_code)
    if not (quantised.packing_of(config) and (absent := quantised.lacked_packages(config))):
        return None
    message = f"it is not compared with plain transformers, which needs {' and '.join(absent)}"
    return Finding("activations", message, f"For that, run `pip install {' '.join(absent)}`.")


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
    checkpoint = open_checkpoint(settings, locate(settings), afresh=True)
    # The reference has reported on the other checks. Of a GGUF model, it widened more weights.
    anew = (layer_check.CHECK, "weights") if checkpoint.stored.gguf else (layer_check.CHECK,)
    yield from (
        f for f in checkpoint.findings if not f.blame and (f.check in anew or not reference)
    )
    if faults := [finding for finding in checkpoint.findings if finding.blame]:
        yield from faults
        return
    if not reference:
        yield from check_prompt(checkpoint)
    try:
        model = serve_checkpoint(checkpoint, settings)
    except Fault as fault:
        if not reference:
            raise
        raise Fault("serving path", fault.finding.message, fault.finding.remedy, SETUP) from fault
    info = model.info
    size = f"with {info.dtype} weights and a context of {info.context_length} tokens"
    yield Finding("serving path", f"it runs {size}, on {model.backend.description}")
    if reference:
        yield serving.compare(model, reference)
    if model.backend.network and model.chat_format:
        prompt = reference.prompt if reference else model.chat_format.example_ids
        yield serving.ends_its_turn(model, prompt[1 - info.context_length :])


def _summary(checkpoint: Checkpoint) -> Finding:
    source, model = checkpoint.source, checkpoint.model
    adapter = f", with the adapter in {source.adapter}" if source.adapter else ""
    stored = checkpoint.stored
    form = quantised.method_of(stored.config) or dtype_name(stored.files[0].dtype)
    form = stored.gguf.label if stored.gguf else form
    return Finding(
        "files",
        f"{model.config.model_type} ({checkpoint.kind.value}), {model.num_parameters():,} "
        f"parameters stored as {form} in {source.folder}{adapter}",
    )
