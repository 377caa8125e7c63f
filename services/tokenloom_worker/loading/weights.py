"""Opens a checkpoint's weights for one backend, if they fit in memory, and surveys them."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from tokenloom_service.findings import Finding
from tokenloom_worker.checkpoint import mismatches
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.stored import StoredModel
from tokenloom_worker.loading import gguf, sizing
from tokenloom_worker.loading.backends import tuned
from tokenloom_worker.loading.layer_check.check import Result
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.loading.weight_cache.packed import PackedWeights
from tokenloom_worker.loading.weight_cache.store import Store
from tokenloom_worker.loading.weight_cache.surveys import Surveyor
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.numerics import dtype_name
from tokenloom_worker.resources import GIB

_SCALES = re.compile(r"(weight_scale|scales)$")  # of 4-bit matrices


def read_whole(
    stored: StoredModel,
    placement: Placement,
    surveyors: Sequence[Surveyor] = (),
    on_host: bool = False,
) -> tuple[Any, list[Finding]]:
    """Reads straight onto the device. With `on_host`, an unquantised model stays on the CPU."""
    method, widening = quantised.method_of(stored.config), ""
    if on_host and not method:
        placement = Placement(torch.device("cpu"), placement.threads)
    if stored.widened_to:
        widening = f"transformers widens {method} weights to {dtype_name(stored.widened_to)} here"
    elif stored.gguf and stored.dtype:
        widening = gguf.widening(stored.gguf, "transformers", dtype_name(stored.dtype))
    if placement.on_gpu:
        placement.select_card()
        option = f"pass {smaller}, " if (smaller := _narrower_dtype_option(stored)) else ""
        remedy = f"Free some, {option}or serve it in another engine and use --upstream."
        placement.check_room(stored.whole_bytes, remedy, widening)
    else:
        sizing.check_memory(stored.whole_bytes, _narrower_dtype_option(stored), why=widening)
    for surveyor in surveyors:
        surveyor.survey(placement.threads)
    model, findings = stored.read_whole(placement.device)
    if widening:
        size = f"{stored.whole_bytes / GIB:.3g} GiB"
        findings.append(Finding("weights", f"{widening}, so they take {size}"))
    return model, findings


def lack_of_room_to_merge(stored: StoredModel, placement: Placement) -> Result | None:
    """The tuned decoder merges an adapter in the host's memory, and transformers on the card."""
    if sizing.fits_in_memory(size := placement.ranks * stored.whole_bytes):
        return None
    message = f"the host has too little memory to merge the adapter into {size / GIB:.3g} GiB"
    remedy = "Free some, or merge it beforehand with peft's merge_and_unload."
    return Result(Finding("adapter", message, remedy), "the memory to merge an adapter")


def open_for_decoder(
    stored: StoredModel,
    placement: Placement,
    quantize: str,
    surveyors: Sequence[Surveyor],
    store: Store | None,
) -> tuple[DecoderWeights, list[Finding], PackedWeights | None]:
    def in_cache() -> PackedWeights | None:
        if not (store and surveyors[0].known) or merges or placement.on_gpu:
            return None
        return PackedWeights.of(store, stored, surveyors[0], quantize)

    if merges := bool(stored.source.adapter):  # each rank then reads the whole model
        sizing.check_memory(placement.ranks * stored.whole_bytes, _narrower_dtype_option(stored))
    stored.files[0].digests = surveyors[0].digests
    weights, findings = tuned.open_weights(stored, quantize)
    method, widening = quantised.method_of(stored.config), ""
    form = dtype_name(stored.dtype or weights.dtype) if quantize == "none" else quantize
    if method and not stored.as_stored:
        widening = f"the tuned decoder widens {method} weights to {form}"
    elif stored.gguf:
        widening = gguf.widening(stored.gguf, "the tuned decoder", form, stored.as_stored)
    if widening:
        size, what = f"{weights.packed_bytes() / GIB:.3g} GiB", "they" if method else "the weights"
        findings.append(Finding("weights", f"{widening}, so {what} take {size}"))
    is_shared = (cached := in_cache()) and cached.are_in_memory(placement.ranks)
    if not (merges or placement.on_gpu or is_shared):
        smaller = _narrower_dtype_option(stored) or "--quantize int8" if quantize == "none" else ""
        if stored.gguf.is_quantised if stored.gguf else stored.as_stored:
            smaller = ""
        held, largest = weights.packed_bytes(), stored.files[0].reading_bytes
        table = weights.spec.embedding
        if placement.ranks > 1 and weights.keeps(table):  # ranks cut it up in float32
            widened = 4 * table.outputs * table.inputs
            held, largest = held + widened, max(largest, widened)
        sizing.check_memory(held, smaller, placement.ranks * largest, why=widening)
    surveys = [surveyor.survey(placement.threads) for surveyor in surveyors]
    if not merges:
        names = set(weights.stored_names.values())
        used = [
            n
            for n in surveys[0]
            if stored.gguf or {n.removesuffix("_scale_inv"), _SCALES.sub("weight", n)} & names
        ]
        non_finite = [
            n for n in used if not surveys[0][n].extremes.to(weights.dtype).isfinite().all()
        ]
        findings += mismatches.non_finite(non_finite, weights.dtype, stored.files[0].dtype)
    return weights, findings, cached or in_cache()


def _narrower_dtype_option(stored: StoredModel) -> str:
    return "--dtype bfloat16" if (stored.widened_to or stored.dtype) == torch.float32 else ""
