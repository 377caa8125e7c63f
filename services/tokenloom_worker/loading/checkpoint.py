"""Opens a checkpoint for the backend that will run it, and notes all that is wrong with it."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tokenloom.v1.generate_pb2 import Parameters
from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker import progress
from tokenloom_worker.checkpoint import defaults
from tokenloom_worker.checkpoint.config import (
    Kind,
    auto_class,
    ignore_untrusted_code,
    is_classifier,
    kind_of,
    read_config,
)
from tokenloom_worker.checkpoint.download import ADAPTER_FILES
from tokenloom_worker.checkpoint.faults import explaining, refuse_pointers
from tokenloom_worker.checkpoint.files import WeightFiles
from tokenloom_worker.checkpoint.gguf.opening import open_gguf
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.resolve import Source, resolve
from tokenloom_worker.checkpoint.stored import StoredModel
from tokenloom_worker.loading import gguf, sizing
from tokenloom_worker.loading.adapters.batching import batched_folders, naming
from tokenloom_worker.loading.adapters.stored import Intake, StoredAdapter
from tokenloom_worker.loading.backends import choice
from tokenloom_worker.loading.gpu_check.check import check_kernels
from tokenloom_worker.loading.gpu_check.trial import Trial
from tokenloom_worker.loading.layer_check import check as layer_check
from tokenloom_worker.loading.placement import Placement, choose_placement
from tokenloom_worker.loading.tokenizing.text import Text, check_sizes, end_ids_of, load_text
from tokenloom_worker.loading.weight_cache.packed import PackedWeights
from tokenloom_worker.loading.weight_cache.store import Store, default_folder
from tokenloom_worker.loading.weight_cache.surveys import Surveyor
from tokenloom_worker.loading.weights import lack_of_room_to_merge, open_for_decoder, read_whole
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.resources import GIB
from tokenloom_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


class Location(NamedTuple):
    source: Source
    placement: Placement
    adapters: Sequence[StoredAdapter] = ()  # of --adapters


@dataclass
class Checkpoint:
    stored: StoredModel
    # For the tuned decoder, DecoderWeights that are still to be read. Otherwise a transformers
    # model, on its device. The doctor's reference is on the CPU unless it is quantised.
    model: Any
    why_not_tuned: str  # empty if the tuned decoder is to run it
    placement: Placement
    text: Text
    digests: list[dict[str, str]]  # of the stored tensors: the model's, then an adapter's
    cached: PackedWeights | None  # where the tuned decoder keeps its weights
    generation_config: dict[str, Any]
    vocab_size: int  # tokens that both the tokenizer and the model have
    end_ids: list[int]
    defaults: Parameters
    findings: list[Finding]

    @property
    def source(self) -> Source:
        return self.stored.source

    @property
    def kind(self) -> Kind:
        return self.stored.kind

    @property
    def config(self) -> Any:
        """The loaded model's config. transformers may keep only the stored config's text half."""
        return _config_of(self.model, self.stored)


@explaining("device", "choosing a device")
def place(settings: WorkerSettings) -> Placement:
    placement = choose_placement(
        settings.device,
        settings.threads,
        settings.tensor_parallel,
        settings.neighbours,
        settings.place,
    )
    if placement.lack and settings.engine == "transformers":
        return replace(placement, warning=None)
    if placement.lack and (
        cause := placement.warning
    ):  # raises if an option rules transformers out
        choice.fall_back(placement.lack, cause, placement, settings.engine, settings.quantize)
    return placement


@explaining("files", "finding the checkpoint")
def locate(settings: WorkerSettings, placement: Placement | None = None) -> Location:
    """Call it in the main thread, where a signal can clean up after a download."""
    settings.adapter_names()  # a bad name or device is refused before the download
    if placement is None:  # a caller that has one reports its warning itself
        placement = place(settings)
        if placement.warning:
            log.warning("%s", placement.warning)
    trust = settings.trust_remote_code
    source = resolve(settings.model, settings.revision, settings.base_model, trust)
    return Location(
        source, placement, _take_adapters(settings, source) if settings.adapters else ()
    )


def _take_adapters(settings: WorkerSettings, source: Source) -> list[StoredAdapter]:
    intake = Intake(default_folder().parent)
    adapters: list[StoredAdapter] = []
    folders = batched_folders(settings, source.adapter or source.folder)
    with progress.reporting("reading the adapters", lambda: f"{len(adapters)} of {len(folders)}"):
        for folder, names in folders:
            with naming(names[0]):
                adapters.append(intake.take(folder, names))
    return adapters


@explaining("files", "opening the checkpoint")
def open_checkpoint(
    settings: WorkerSettings, location: Location, as_reference: bool = False, afresh: bool = False
) -> Checkpoint:
    """Raises a Fault that stops the reading. Other faults are among the findings.

    Cheap checks come first, so that most faults are named before any weight is read. The doctor's
    reference is a transformers model. It is not hashed, and is widened to float32 if there is room.
    `afresh` reads the weights, and compares layers with transformers, whatever is remembered.
    """
    (source, placement, adapters), trust = location, settings.trust_remote_code
    placement.configure_libraries()
    opened_ns = time.time_ns()
    in_gguf = open_gguf(source.folder) if source.is_gguf else None
    config, kind, unused_code = _open_config(source, in_gguf and in_gguf.read_config(), trust)
    if not quantised.packing_of(config):
        quantised.check_loadable(config)
    lack = choice.lack_for_adapters(config) if source.adapter else ""
    if adapters and kind != Kind.CAUSAL:
        message = f"--adapters needs a causal language model, and {settings.model} is not one"
        raise Fault("adapter", message, "Serve each as a MODEL, which merges it.", SETUP)
    if adapters and placement.on_gpu:
        lack = "GPU kernels for --adapters"
    why_not_tuned = choice.why_not_tuned(
        config, kind, placement, settings.engine, settings.quantize, lack
    )
    if as_reference or why_not_tuned:
        quantised.check_loadable(config)
    files = [in_gguf or WeightFiles(source.folder)]
    files += [WeightFiles(source.adapter, ADAPTER_FILES)] if source.adapter else []
    generation_config = defaults.read(source, kind, in_gguf.generation_config if in_gguf else None)
    from_gguf = in_gguf.read_tokenizer if in_gguf else None
    text = load_text(source, config, kind, settings.model, settings.chat_template, trust, from_gguf)

    dtype = _choose_dtype(settings.dtype, files[0], config, widen_if_room=as_reference)
    if not (as_reference or why_not_tuned):  # quantised weights get the other weights' dtype
        dtype = dtype or files[0].dtype
    converts = (settings.dtype, settings.quantize) != ("auto", "none") or source.adapter
    is_encoded = source.is_gguf or quantised.has_kernels(config)
    as_stored = is_encoded and not (converts or why_not_tuned or placement.on_gpu)
    stored = StoredModel(source, config, kind, files, dtype, trust, in_gguf, as_stored)
    card_findings: list[Finding] = []
    if placement.on_gpu and settings.engine == "auto" and not (as_reference or why_not_tuned):
        finding, lack = _check_gpu_kernels(stored, placement, settings, text, afresh)
        card_findings.append(finding)
        why_not_tuned = lack and choice.fall_back(
            lack, finding, placement, settings.engine, settings.quantize
        )
    cache_bytes = 0 if afresh else int(settings.weight_cache_gb * GIB)
    store, cached = Store(default_folder(), cache_bytes) if cache_bytes else None, None
    surveyors = [] if as_reference else [Surveyor(part, store, opened_ns) for part in files]
    if as_reference or why_not_tuned:
        model, findings = read_whole(stored, placement, surveyors, on_host=as_reference)
    else:
        model, findings, cached = open_for_decoder(
            stored, placement, settings.quantize, surveyors, store
        )

    rows = _embedding_rows(model)
    vocab_size, end_ids = min(text.tokenizer.size, rows), []
    findings += filter(None, [*card_findings, source.failed_download])
    findings += [*source.findings, *unused_code, check_sizes(text, rows), *text.findings]
    if kind == Kind.ENCODER:
        findings += [] if is_classifier(config) else _review_pooling(source)
    else:
        end_ids = end_ids_of(_config_of(model, stored), generation_config, text, vocab_size)
        findings += defaults.review(generation_config, end_ids)
    checkpoint = Checkpoint(
        stored=stored,
        model=model,
        why_not_tuned=why_not_tuned,
        placement=placement,
        text=text,
        digests=[surveyor.digests for surveyor in surveyors],
        cached=cached,
        generation_config=generation_config,
        vocab_size=vocab_size,
        end_ids=end_ids,
        defaults=defaults.default_parameters(generation_config),
        findings=gguf.review(in_gguf, findings) if in_gguf else findings,
    )
    del model  # after a mismatch, an adapter's merge must not be held twice
    if isinstance(checkpoint.model, DecoderWeights) and not any(f.blame for f in findings):
        _check_layers(checkpoint, settings, afresh)
    return checkpoint


def _check_gpu_kernels(
    stored: StoredModel, placement: Placement, settings: WorkerSettings, text: Text, afresh: bool
) -> layer_check.Result:
    if stored.source.adapter and (shortfall := lack_of_room_to_merge(stored, placement)):
        return shortfall
    assert stored.dtype
    step_tokens, int8 = settings.batch_limits(on_gpu=True)[1], settings.quantize == "int8"
    vocab_size = min(text.tokenizer.size, stored.config.get_text_config(decoder=True).vocab_size)
    trial = Trial(stored.config, placement.device, stored.dtype, step_tokens, int8, vocab_size)
    return check_kernels(trial, afresh)


def _check_layers(checkpoint: Checkpoint, settings: WorkerSettings, afresh: bool) -> None:
    """Hands the checkpoint to transformers if the tuned decoder gets its layers wrong."""
    stored, placement = checkpoint.stored, checkpoint.placement
    if not layer_check.is_due(stored, placement, settings.engine):
        return
    spec, digests = checkpoint.model.spec, checkpoint.digests[0]
    finding, lack = layer_check.check_layers(stored, spec, digests, placement.threads, afresh)
    checkpoint.findings.append(finding)
    if not lack:
        return
    try:
        checkpoint.why_not_tuned = choice.why_not_tuned(
            stored.config, stored.kind, placement, settings.engine, settings.quantize, lack
        )
    except Fault as refusal:
        remedy = f"{refusal.finding.remedy} {finding.remedy}"
        raise Fault(finding.check, refusal.finding.message, remedy, SETUP) from refusal
    quantised.check_loadable(stored.config)
    checkpoint.model = None
    checkpoint.model, findings = read_whole(stored, placement)
    checkpoint.findings += [new for new in findings if new not in checkpoint.findings]


def _open_config(source: Source, from_gguf: Any, trust: bool) -> tuple[Any, Kind, list[Finding]]:
    if from_gguf is not None:
        return from_gguf, Kind.CAUSAL, []
    refuse_pointers(source.folder / "config.json")
    config = read_config(source.folder, trust)
    kind = kind_of(config, source.first_with("modules.json"))
    auto_class(config, kind)  # refuses a model that does not continue text
    return config, kind, ignore_untrusted_code(config, trust)


def _config_of(model: Any, stored: StoredModel) -> Any:
    return stored.config if isinstance(model, DecoderWeights) else model.config


def _review_pooling(source: Source) -> list[Finding]:
    if (source.first_with("modules.json") / "modules.json").exists():
        return []
    message = "there is no modules.json, so an embedding is the mean of the tokens' states"
    remedy = "If the model has pooling of its own, fetch all of its files, with the hub in reach."
    return [Finding("pooling", message, remedy)]


def _choose_dtype(
    wanted: str, files: WeightFiles, config: Any, widen_if_room: bool
) -> torch.dtype | None:
    method = quantised.method_of(config)
    if widen_if_room and not method and sizing.fits_in_memory(files.bytes_in(torch.float32)):
        return torch.float32
    if wanted != "auto":
        chosen: torch.dtype = getattr(torch, wanted)
        return chosen
    return None if method else files.dtype


def _embedding_rows(model: Any) -> int:
    if isinstance(model, DecoderWeights):
        return model.spec.vocab_size
    table = model.get_input_embeddings()
    return int(getattr(table, "num_embeddings", 0) or model.config.get_text_config().vocab_size)
