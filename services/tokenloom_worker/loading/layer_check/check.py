"""Decides whether a checkpoint needs the comparison, runs it at most once, and words the result."""

import hashlib
import json
import logging
from typing import NamedTuple

import transformers

import tokenloom
from tokenloom_service.findings import Finding
from tokenloom_worker import numerics, resources
from tokenloom_worker.checkpoint.stored import StoredModel
from tokenloom_worker.loading.layer_check import process
from tokenloom_worker.loading.layer_check.outcome import Outcome, Verdict
from tokenloom_worker.loading.layer_check.record import Record
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.models.spec import DecoderSpec
from tokenloom_worker.resources import GIB

log = logging.getLogger(__name__)

_TRIED_WITH_REAL_WEIGHTS = ("llama",)
# A smaller model is a toy for trying a set-up, and the comparison would double its start time.
_FEWEST_WEIGHTS = 10_000_000
_PROCESS_BYTES = int(0.8 * GIB)  # torch, transformers, and Numba as it compiles
_LIMIT_SECONDS = 300.0  # most of which is for compiling the kernels, on a slow machine
CHECK = "layers"


class Result(NamedTuple):
    finding: Finding
    lack: str = ""  # after a mismatch: what the tuned decoder lacks


def is_due(stored: StoredModel, placement: Placement, engine: str) -> bool:
    if engine != "auto" or placement.on_gpu or stored.config.model_type in _TRIED_WITH_REAL_WEIGHTS:
        return False
    return sum(tensor.numel() for tensor in stored.files[0].tensors.values()) >= _FEWEST_WEIGHTS


def check_layers(
    stored: StoredModel, spec: DecoderSpec, digests: dict[str, str], threads: int, afresh: bool
) -> Result:
    """For a model with an adapter, compares the base. peft does the merge for both backends."""
    record = Record(_key(stored, spec, digests))
    if not afresh and (known := record.read()):
        return _result(known, record)
    log.info("comparing some of its layers with transformers (a first start does)")
    with record.locked(_LIMIT_SECONDS + 10):
        if not afresh and (known := record.read()):
            return _result(known, record)
        record.write(outcome := _run(stored, threads))
    return _result(outcome)


def _key(stored: StoredModel, spec: DecoderSpec, digests: dict[str, str]) -> str:
    """Unlike the fingerprint, the key leaves out the tokenizer, the template and any adapter."""
    parts = [
        stored.files[0].stored_config(),
        digests,
        str(stored.dtype),
        repr(spec),
        [numerics.VERSION, tokenloom.__version__, transformers.__version__],
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _run(stored: StoredModel, threads: int) -> Outcome:
    if shortfall := memory_shortfall(_PROCESS_BYTES):
        return shortfall
    arguments = (stored.source.folder, stored.dtype, threads)
    return process.run(__package__, arguments, _LIMIT_SECONDS).outcome


def memory_shortfall(needed_bytes: int) -> Outcome | None:
    if needed_bytes <= (available := resources.available_memory_bytes()):
        return None
    sizes = f"{needed_bytes / GIB:.3g} GiB of memory, and {available / GIB:.3g} GiB is available"
    return Outcome(Verdict.UNKNOWN, f"it needs {sizes}")


def _result(outcome: Outcome, remembered_in: Record | None = None) -> Result:
    detail = outcome.detail + (f" (remembered in {remembered_in.path})" if remembered_in else "")
    if outcome.verdict == Verdict.AGREES:
        return Result(Finding(CHECK, f"the tuned decoder agrees with transformers in {detail}"))
    if outcome.verdict == Verdict.UNKNOWN:
        message = f"the tuned decoder runs without a comparison with transformers: {detail}"
        remedy = "The next start tries again. If answers look wrong, pass --engine transformers."
        return Result(Finding(CHECK, message, remedy))
    message = f"the tuned decoder differs from transformers in {detail}"
    remedy = (
        "Report this as a bug in tokenloom, with the model's name and config.json. "
        "--engine tuned runs the tuned decoder regardless."
    )
    return Result(
        Finding(CHECK, message, remedy), f"agreement with transformers in {outcome.detail}"
    )
