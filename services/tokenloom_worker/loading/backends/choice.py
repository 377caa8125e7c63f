"""Chooses between the tuned decoder and transformers, from the config alone."""

from typing import Any

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker.checkpoint.config import Kind
from tokenloom_worker.checkpoint.faults import blaming
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.models import shards
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.recording.needs import missing_on_gpus, missing_when_split
from tokenloom_worker.models.spec import UnsupportedError


def why_not_tuned(
    config: Any, kind: Kind, placement: Placement, engine: str, quantize: str, known_lack: str = ""
) -> str:
    """Empty if the tuned decoder is to run it. Refuses options that transformers cannot honour."""
    if (kind, engine) == (Kind.ENCODER, "tuned"):  # tuned_encoder.py honours or refuses that
        engine = "auto"
    needs = _needs(placement, engine, quantize)
    if engine == "transformers":
        if option := next(iter(needs), None):
            message = f"{option} needs the tuned decoder, and --engine transformers rules that out"
            raise Fault("serving path", message, "Leave one of them out.", SETUP)
        return "--engine says"
    if not (lack := known_lack or _lack(config, kind, placement, quantize) or placement.lack):
        return ""
    if option := next(iter(needs), None):
        message = f"{option} needs the tuned decoder, which lacks {lack}"
        raise Fault("serving path", message, f"Leave it out, or {needs[option]}.", SETUP)
    return f"the tuned decoder lacks {lack}"


def fall_back(lack: str, cause: Finding, placement: Placement, engine: str, quantize: str) -> str:
    """As `why_not_tuned`, where the machine is the cause. A refusal gives that cause first."""
    if option := next(iter(_needs(placement, engine, quantize)), None):
        message = f"{cause.message.rstrip('.')}. {option} needs the tuned decoder"
        remedy = f"{cause.remedy} Without {option}, transformers serves the model on the card."
        raise Fault(cause.check, message, remedy, SETUP)
    return f"the tuned decoder lacks {lack}"


def _needs(placement: Placement, engine: str, quantize: str) -> dict[str, str]:
    """The options that need the tuned decoder, each with another way to its end."""
    needs = {}
    if quantize != "none":
        needs[f"--quantize {quantize}"] = "serve a quantised checkpoint"
    if placement.ranks > 1:
        other_way = "split the model in another engine, and use --upstream"
        needs[f"--tensor-parallel {placement.ranks}"] = other_way
    if engine == "tuned":
        needs["--engine tuned"] = "pass --engine transformers"
    return needs


def lack_for_adapters(config: Any) -> str:
    """peft merges only into weights that transformers has widened."""
    packed = quantised.has_kernels(config) and not quantised.is_widened(config)
    return (
        "a way to merge an adapter into 4-bit weights"
        if quantised.packing_of(config) or packed
        else ""
    )


def _lack(config: Any, kind: Kind, placement: Placement, quantize: str) -> str:
    if kind != Kind.CAUSAL:
        return "an encoder"
    remedy = "Copy it from the base model."
    with blaming("config", f"this {config.model_type} config", remedy, we_parse=True):
        try:
            spec = decoder_spec(config)
        except UnsupportedError as lack:
            return str(lack)
    if quantize == "int4" and placement.on_gpu:
        return "GPU kernels for int4"
    if quantised.reorders_inputs(config) and any(spec.mixtures()):
        return "experts whose inputs are reordered"
    method = quantised.method_of(config)
    if method and (placement.on_gpu or not quantised.has_kernels(config)):
        # Widening them would cost memory where transformers has kernels that keep them packed.
        with blaming("weights", "the quantization_config in config.json"):
            if placement.on_gpu or not quantised.is_widened(config):
                return f"kernels for {method} weights"
    if placement.on_gpu and (feature := missing_on_gpus(spec)):
        return f"GPU kernels for {feature}"
    if placement.ranks > 1:
        if feature := missing_when_split(spec):
            return f"a way to split {feature}"
        shards.check_heads(spec, placement.ranks)
    return ""
