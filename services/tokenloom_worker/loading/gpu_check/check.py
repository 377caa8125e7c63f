"""Runs the check unless a pass is remembered, and words the result."""

import hashlib
import json
import logging
from contextlib import suppress
from importlib.resources import files

import torch
import transformers

import tokenloom
from tokenloom_service.findings import Finding
from tokenloom_worker import numerics
from tokenloom_worker.checkpoint.faults import outside_cause
from tokenloom_worker.loading.gpu_check import cards
from tokenloom_worker.loading.gpu_check.trial import Trial
from tokenloom_worker.loading.layer_check import process
from tokenloom_worker.loading.layer_check.check import Result
from tokenloom_worker.loading.layer_check.outcome import Outcome, Verdict
from tokenloom_worker.loading.layer_check.record import Record
from tokenloom_worker.models.families import decoder_spec

log = logging.getLogger(__name__)

CHECK = "GPU kernels"
# Nearly all for compiling. The limit is generous, since a timeout means the slow backend.
_LIMIT_SECONDS = 600.0
_LOGGED_CHARACTERS = 4000


def check_kernels(trial: Trial, afresh: bool = False, limit_seconds: float | None = None) -> Result:
    """The result has a `lack` unless the kernels pass. `afresh` ignores a remembered pass."""
    limit_seconds, setting = limit_seconds or _LIMIT_SECONDS, _describe_setting(trial.device)
    record = Record(_key(trial, setting))
    if not afresh and (known := record.read()):
        return _result(known, setting, record)
    log.info("compiling the GPU kernels and comparing them with transformers (a first start does)")
    with record.locked(limit_seconds + 20):
        if not afresh and (known := record.read()):
            return _result(known, setting, record)
        outcome, stderr = process.run(__package__, [trial.to_json()], limit_seconds)
        if outcome.verdict == Verdict.DIFFERS:
            # Recorded as UNKNOWN, a failure counts only for the replicas that are waiting for it.
            outcome = Outcome(Verdict.UNKNOWN, f"they differ from transformers: {outcome.detail}")
        if outcome.verdict != Verdict.AGREES:
            if stderr:
                log.warning("the check of the GPU kernels wrote: %s", stderr[-_LOGGED_CHARACTERS:])
            with suppress(OSError):  # an earlier pass no longer holds
                record.path.unlink()
        record.write(outcome)
    return _result(outcome, setting)


def _describe_setting(device: torch.device) -> str:
    import triton  # only a machine with a card need have it

    versions = f"torch {torch.__version__} and Triton {triton.__version__}"
    if device.type != "cuda":
        return f"Triton's interpreter, with {versions}"
    card = torch.cuda.get_device_properties(device)
    driver = f"driver {listed.driver}, " if (listed := cards.listed_card()) else ""
    return f"{card.name} (sm_{card.major}{card.minor}), with {driver}{versions}"


def _key(trial: Trial, setting: str) -> str:
    """Weights play no part, so models of one shape share a pass."""
    # In a git checkout, the kernels can change while the version does not.
    folder = files("tokenloom_worker.kernels.cuda")
    sources = sorted(file.read_text() for file in folder.iterdir() if file.name.endswith(".py"))
    parts = [
        setting,
        repr(decoder_spec(trial.two_layers())),
        [str(trial.dtype), trial.int8, trial.step_tokens, trial.vocab_size],
        [numerics.VERSION, tokenloom.__version__, transformers.__version__, sources],
    ]
    return f"gpu-{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]}"


def _result(outcome: Outcome, setting: str, remembered_in: Record | None = None) -> Result:
    if outcome.verdict == Verdict.AGREES:
        where = f" (remembered in {remembered_in.path})" if remembered_in else ""
        message = f"the GPU kernels agree with transformers on {setting}: {outcome.detail}{where}"
        return Result(Finding(CHECK, message))
    message = f"the GPU kernels fail their check on {setting}: {outcome.detail}"
    remedy = "Report it as a bug in tokenloom, with this line and the model's config.json."
    if found := outside_cause(RuntimeError(outcome.detail)):  # such as a full disk
        remedy = found[0].remedy
    remedy += " Every start checks again, unless it has --engine transformers or --engine tuned."
    return Result(Finding(CHECK, message, remedy), "GPU kernels that pass their check")
