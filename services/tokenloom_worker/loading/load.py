"""Gives a checkpoint a backend and a cache, and runs the start-up check on the result."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenloom.v1 import model_pb2 as pb
from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_service.process import ServiceError
from tokenloom_worker.batch import BLOCK_TOKENS
from tokenloom_worker.checkpoint.config import Kind, trained_positions
from tokenloom_worker.checkpoint.faults import REPORT_IT, explaining
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.engine.cache.states import SLOTS_PER_SEQUENCE
from tokenloom_worker.kv_cache import Pool
from tokenloom_worker.loading import sizing, startup_check
from tokenloom_worker.loading.adapters import fitting
from tokenloom_worker.loading.adapters.stored import StoredAdapter
from tokenloom_worker.loading.backends import pooling, tuned, tuned_encoder
from tokenloom_worker.loading.backends.backend import Backend
from tokenloom_worker.loading.checkpoint import (
    Checkpoint,
    Location,
    locate,
    open_checkpoint,
)
from tokenloom_worker.loading.fingerprint import fingerprint, short_digest
from tokenloom_worker.loading.loaded import EngineConfig, LoadedModel
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.loading.scoring import scoring_of
from tokenloom_worker.loading.vision import finding_on, load_vision
from tokenloom_worker.loading.weights import dtype_name
from tokenloom_worker.models.adapters import Targets, adaptable_shapes
from tokenloom_worker.models.vision.vision import Vision
from tokenloom_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

# transformers' code is the first to use some values of a config, so either side may be wrong.
_ASK_THE_DOCTOR = "Run `tokenloom doctor` on it, which tells a fault in the checkpoint from a bug."
_CHATTING = (pb.CAPABILITY_CHAT, pb.CAPABILITY_TOOLS, pb.CAPABILITY_REASONING)


def load(settings: WorkerSettings, location: Location | None = None) -> LoadedModel:
    started = time.monotonic()
    checkpoint = open_checkpoint(settings, location := location or locate(settings))
    _report(checkpoint.findings)
    remedy = _ASK_THE_DOCTOR if checkpoint.why_not_tuned else REPORT_IT
    with explaining("serving path", f"starting this {checkpoint.config.model_type} model", remedy):
        model = serve_checkpoint(checkpoint, settings, location.adapters)
    _report([*filter(None, [finding_on(model.backend.vision, model.backend.why_no_images)])])
    placement = checkpoint.placement
    where = placement.device if placement.on_gpu else f"{placement.threads} threads"
    log.info(
        "loaded in %.1f s: %s, %s, context %d, cache for %s, on %s",
        *(time.monotonic() - started, model.info.dtype, where),
        *(model.info.context_length, _cache_in_words(model)),
        model.backend.description,
    )
    if model.adapters:
        size = sum(adapter.size for adapter in model.adapters) / 2**20
        log.info("%d adapters, of %.0f MiB, load as they are used", len(model.adapters), size)
    return model


def serve_checkpoint(
    checkpoint: Checkpoint, settings: WorkerSettings, adapters: Sequence[StoredAdapter] = ()
) -> LoadedModel:
    """The backend takes `checkpoint.model` over, so it is None afterwards."""
    info, loaded_dtype = _describe(checkpoint, settings), dtype_name(checkpoint.model.dtype)
    scoring, only_reranks = scoring_of(checkpoint, settings.model), checkpoint.text.only_reranks
    vision, why_no_images = load_vision(checkpoint, settings.max_images)
    backend = _build_backend(checkpoint, info.context_length, settings, adapters, vision)
    if not backend.why_no_images:
        backend.vision, backend.why_no_images = vision, why_no_images
    if scoring and backend.encoder and scoring.pairs in (None, scoring.texts):
        backend.encoder = pooling.with_token_types(backend.encoder, scoring.texts)
    checkpoint.model, on_gpu = None, checkpoint.placement.on_gpu
    _warn_of_idle_options(checkpoint, backend, settings)
    info.capabilities.extend([*backend.capabilities, *_text_capabilities(checkpoint)])
    info.why_no_images = backend.why_no_images
    info.numerics_id = short_digest(f"{backend.numerics} {loaded_dtype}")
    size, info.context_length = _allocate_cache(
        backend, info.context_length, checkpoint.placement, settings
    )
    overflow = startup_check.overflow_fault(backend)
    model = LoadedModel(
        info=info,
        tokenizer=checkpoint.text.tokenizer,
        chat_format=checkpoint.text.chat_format,
        backend=backend,
        engine=_engine_config(backend, size, on_gpu, settings),
        on_gpu=on_gpu,
        non_finite=overflow.finding,
        prompts=pooling.prompts_of(checkpoint),
        scoring=scoring,
    )
    vector = startup_check.trial_embedding(model)
    if not (np.isfinite(vector).all() and startup_check.generates(model)):
        raise overflow
    info.embedding_dimensions = 0 if scoring and backend.encoder else len(vector)
    info.capabilities.extend(_reading_capabilities(model))
    if only_reranks:
        info.capabilities[:] = [able for able in info.capabilities if able not in _CHATTING]
    info.load_time.GetCurrentTime()
    return replace(model, adapters=[fitting.describe(adapter, info) for adapter in adapters])


def _describe(checkpoint: Checkpoint, settings: WorkerSettings) -> pb.Model:
    """What is known before the backend is built."""
    return pb.Model(
        names=settings.names(),
        vocab_size=checkpoint.vocab_size,
        architecture=checkpoint.config.model_type,
        dtype=_form_of_weights(checkpoint) if settings.quantize == "none" else settings.quantize,
        model_fingerprint=fingerprint(checkpoint),
        capabilities=[pb.CAPABILITY_TOKENIZE],
        defaults=checkpoint.defaults,
        end_token_ids=checkpoint.end_ids,
        context_length=sizing.context_length(_positions(checkpoint), settings.max_model_len),
    )


def _form_of_weights(checkpoint: Checkpoint) -> str:
    stored = checkpoint.stored
    if stored.as_stored and not checkpoint.why_not_tuned:
        return stored.gguf.label if stored.gguf else str(quantised.method_of(stored.config))
    return dtype_name(checkpoint.model.dtype)


def _build_backend(
    checkpoint: Checkpoint,
    context: int,
    settings: WorkerSettings,
    adapters: Sequence[StoredAdapter],
    vision: Vision | None,
) -> Backend:
    cache_dtype, images = _cache_dtype(checkpoint, settings), vision.use if vision else None
    if checkpoint.why_not_tuned:
        if encoder := tuned_encoder.build(checkpoint, settings.engine):
            return encoder
        from tokenloom_worker.loading.backends import hf  # its imports take most of a second

        return hf.build(checkpoint, adapters, images)
    placement = checkpoint.placement
    limits = tuned.Limits(
        context, _batch_limits(settings, placement.on_gpu, vision)[1], cache_dtype
    )
    weights, stored, targets = checkpoint.model, checkpoint.stored, None
    if adapters:
        modules = fitting.targets_of(adapters, adaptable_shapes(weights.spec))
        targets = Targets(weights.spec, modules, max(adapter.rank for adapter in adapters))
    return tuned.build(
        weights,
        stored,
        settings.quantize,
        placement,
        limits,
        checkpoint.vocab_size,
        checkpoint.cached,
        targets,
        images,
    )


def _batch_limits(settings: WorkerSettings, on_gpu: bool, vision: Vision | None) -> tuple[int, int]:
    """Beside all that decode, a step has room for image tokens that must be read together."""
    max_running, step_tokens = settings.batch_limits(on_gpu)
    return max_running, max(step_tokens, max_running + (vision.longest_run if vision else 0))


def _cache_dtype(checkpoint: Checkpoint, settings: WorkerSettings) -> str:
    wanted, of_weights = settings.kv_cache_dtype, dtype_name(checkpoint.model.dtype)
    if not (checkpoint.why_not_tuned or checkpoint.placement.on_gpu):
        exact = _form_of_weights(checkpoint) == "float32" and settings.quantize == "none"
        return wanted if wanted != "auto" else "float32" if exact else "float16"
    if wanted in ("auto", of_weights) or checkpoint.kind == Kind.ENCODER:
        return of_weights
    why = checkpoint.why_not_tuned
    message = (
        f"--kv-cache-dtype {wanted} needs the tuned decoder on a CPU. This model runs "
        f"{f'in transformers, as {why}' if why else 'on a GPU'}, so its cache is {of_weights}"
    )
    raise Fault("serving path", message, "Leave it out.", SETUP)


def _allocate_cache(
    backend: Backend, context: int, placement: Placement, settings: WorkerSettings
) -> tuple[sizing.CacheSize, int]:
    """Returns its size, and the context length that this allows."""
    if not backend.network:
        return sizing.CacheSize(), context
    max_running, step_tokens = _batch_limits(settings, placement.on_gpu, backend.vision)
    available = backend.free_gpu_bytes
    budget = sizing.CacheBudget(
        available_bytes=placement.free_bytes() if available is None else available,
        max_running=max_running,
        step_tokens=step_tokens,
        wanted_gib=settings.kv_cache_gb,
        neighbours=settings.neighbours,
        ranks=placement.ranks,
        on_gpu=placement.on_gpu,
    )
    spec = backend.network.cache.spec
    size, context = sizing.size_cache(budget, spec, context, not settings.max_model_len)
    if size.window_blocks or size.state_slots:
        backend.network.allocate_cache(*size)
    else:
        backend.network.allocate_cache(size.blocks)
    return size, context


def _cache_in_words(model: LoadedModel) -> str:
    config, network = model.engine, model.backend.network
    has_full_layers = not network or network.cache.spec.bytes_in(Pool.FULL)
    parts = {
        "tokens": config.cache_blocks * BLOCK_TOKENS if has_full_layers else 0,
        "tokens in windows": config.window_blocks * BLOCK_TOKENS,
        "states": config.state_slots,
    }
    return " and ".join(f"{count} {what}" for what, count in parts.items() if count) or "0 tokens"


def _engine_config(
    backend: Backend, size: sizing.CacheSize, on_gpu: bool, settings: WorkerSettings
) -> EngineConfig:
    max_running, step_tokens = _batch_limits(settings, on_gpu, backend.vision)
    if 0 < (room := size.state_slots // SLOTS_PER_SEQUENCE) < max_running:
        say = log.warning if settings.max_running else log.info
        say("the cache has states for %d generations at once; --kv-cache-gb raises it", room)
        max_running = room
    return EngineConfig(
        cache_blocks=size.blocks,
        window_blocks=size.window_blocks,
        state_slots=size.state_slots,
        max_running=max_running,
        step_tokens=step_tokens,
        draft_tokens=settings.speculate if backend.batch_invariant else 0,
    )


def _warn_of_idle_options(
    checkpoint: Checkpoint, backend: Backend, settings: WorkerSettings
) -> None:
    """None can change an answer, and `serve` gives them to all its models, so no refusal."""
    if settings.kv_cache_gb is not None and not backend.network:
        log.warning("--kv-cache-gb has no effect: an encoder has no KV cache")
    if settings.kv_cache_dtype != "auto" and not backend.network:
        log.warning("--kv-cache-dtype has no effect: an encoder has no KV cache")
    if settings.speculate not in (0, WorkerSettings.speculate) and checkpoint.why_not_tuned:
        log.warning("--speculate has no effect: only the tuned decoder speculates")


def _report(findings: list[Finding]) -> None:
    for finding in findings:
        if not finding.blame:
            log.log(logging.WARNING if finding.remedy else logging.INFO, "%s", finding)
    if fault := next((finding for finding in findings if finding.blame), None):
        raise ServiceError(str(fault))


def _text_capabilities(checkpoint: Checkpoint) -> list["pb.Capability.ValueType"]:
    chat_format = checkpoint.text.chat_format
    present = {
        pb.CAPABILITY_OUTPUT_FORMAT: checkpoint.end_ids,
        pb.CAPABILITY_TOOLS: checkpoint.end_ids,
        pb.CAPABILITY_PROMPT_LOGPROBS: checkpoint.kind == Kind.CAUSAL,
        pb.CAPABILITY_REASONING: chat_format and chat_format.thinks,
    }
    return [capability for capability, holds in present.items() if holds]


def _reading_capabilities(model: LoadedModel) -> list["pb.Capability.ValueType"]:
    present = {
        pb.CAPABILITY_EMBED: model.info.embedding_dimensions,
        pb.CAPABILITY_RERANK: model.scoring and model.scoring.pairs,
        pb.CAPABILITY_CLASSIFY: model.scoring and model.scoring.labels,
    }
    return [capability for capability, holds in present.items() if holds]


def _positions(checkpoint: Checkpoint) -> int | None:
    if checkpoint.kind == Kind.ENCODER:
        return pooling.longest_input(checkpoint)
    return trained_positions(checkpoint.config)
