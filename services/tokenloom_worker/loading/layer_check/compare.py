"""Chooses a layer of each kind, runs it on both sides, and judges the logits."""

import gc
import math
import random
import re
from pathlib import Path

import numpy as np
import torch

from tokenloom_worker import resources
from tokenloom_worker.batch import Floats
from tokenloom_worker.checkpoint.config import trained_positions
from tokenloom_worker.loading.layer_check.check import memory_shortfall
from tokenloom_worker.loading.layer_check.excerpt import open_excerpt
from tokenloom_worker.loading.layer_check.outcome import Outcome, Verdict
from tokenloom_worker.loading.layer_check.reference import Reference
from tokenloom_worker.loading.layer_check.tuned_layers import tuned_logits
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.spec import AttentionSpec, DecoderSpec, MlpSpec
from tokenloom_worker.models.trial import row_errors

_TOKENS = 96  # more than the trial's chunk, transformers' recurrent chunk and the window
# At much later positions, the last bit of a RoPE frequency would count as a mismatch.
_FARTHEST_POSITION = 32768
_TOLERANCE = 2e-3  # of the logits' spread. Rounding in float32 gives about 1e-6
# Rounding can flip a near-tie between two experts, which changes that token alone. This is less
# than DECODED_TOKENS, so that a fault in decoding still shows.
_REROUTED_TOKENS = 2
_WORKING_BYTES = 2**28  # beside the layers: tables, activations and Numba's compiler


def compare(folder: Path, dtype: str, threads: int) -> Outcome:
    (placement := Placement(torch.device("cpu"), threads)).configure_libraries()
    config, tensors = open_excerpt(folder, getattr(torch, dtype.removeprefix("torch.")))
    spec, reference = decoder_spec(config), Reference(config, tensors)
    trials = _trials(spec, reference)
    if shortfall := memory_shortfall(_WORKING_BYTES + max(map(reference.loading_bytes, trials))):
        return shortfall
    # Special tokens, which may stand for images, are at the start or beyond the excerpt.
    ids = random.Random(0).choices(range(spec.vocab_size // 2, spec.vocab_size), k=_TOKENS)
    strides = _strides(spec, trained_positions(config))
    errors: dict[int, float] = {}
    non_finite = ""
    for layers in sorted(trials, key=len, reverse=True):
        if layers[-1] in errors:  # a longer trial has covered this layer
            continue
        expected = reference.logits(layers, ids, strides)
        if not np.isfinite(expected).all():
            non_finite = f"transformers gives NaN or infinite values in layer {layers[-1]}"
            continue
        _free_memory()
        routes = any(not isinstance(spec.layers[index].mlp, MlpSpec) for index in layers)
        error = max(
            _error(tuned_logits(spec, tensors, placement, layers, ids, stride), theirs, routes)
            for stride, theirs in zip(strides, expected, strict=True)
        )
        errors = dict.fromkeys(layers if error <= _TOLERANCE else layers[-1:], error) | errors
        _free_memory()
    if wrong := {index: error for index, error in errors.items() if error > _TOLERANCE}:
        return Outcome(Verdict.DIFFERS, _describe(wrong))
    if non_finite:
        return Outcome(Verdict.UNKNOWN, non_finite)
    return Outcome(Verdict.AGREES, _describe(errors))


def _trials(spec: DecoderSpec, reference: Reference) -> list[list[int]]:
    """Lists of layers to run.

    Each list tests its last layer. Two layers are of one kind only if both backends build them
    alike.
    """
    kinds = {
        (re.sub(r"\.\d+\.", ".", repr(layer)), reference.kind_of(index)): index
        for index, layer in enumerate(spec.layers)
    }
    chosen, trials = sorted(kinds.values()), []
    for index in chosen:
        attention, before = spec.layers[index].attention, set()
        if isinstance(attention, AttentionSpec) and attention.cache_of is not None:
            # This layer reuses another's keys. transformers may take them from a different layer,
            # so the earlier chosen layers run too.
            before = {attention.cache_of, *(other for other in chosen if other < index)}
        trials.append([*sorted(before), index])
    return trials


def _strides(spec: DecoderSpec, context: int | None) -> list[int]:
    """Distances between positions, so that a few tokens reach far enough to test RoPE scaling."""
    reaches = {min(context or _FARTHEST_POSITION, _FARTHEST_POSITION)}
    reaches |= {spec.long_after} if spec.long_after else set()
    periods = [
        attention.query_growth[1] for attention in spec.attentions() if attention.query_growth
    ]
    return [math.gcd(2 ** int(math.log2(max(1, n / _TOKENS))), *periods) for n in sorted(reaches)]


def _error(ours: Floats, theirs: Floats, routes: bool) -> float:
    with np.errstate(all="ignore"):  # an untrained token's logits can all be 0
        errors = np.where((ours == theirs).all(axis=1), 0, row_errors(ours, theirs))
    if not np.isfinite(errors).all():
        return math.inf
    return float(np.sort(errors)[-1 - routes * _REROUTED_TOKENS])


def _free_memory() -> None:
    gc.collect()
    resources.return_freed_memory()


def _describe(errors: dict[int, float]) -> str:
    *others, last = map(str, sorted(errors))
    layers = f"layers {', '.join(others)} and {last}" if others else f"layer {last}"
    return f"{layers}, with an error of {max(errors.values()):.1e} of the logits' spread"
