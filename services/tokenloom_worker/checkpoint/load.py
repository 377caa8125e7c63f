"""Loads a checkpoint onto the tuned decoder, and tries it before anyone can use it."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenloom._process import ServiceError
from tokenloom.v1 import model_pb2 as pb
from tokenloom_worker import resources
from tokenloom_worker.batch import BLOCK_TOKENS, Chunk
from tokenloom_worker.checkpoint import defaults, sizing
from tokenloom_worker.checkpoint.fingerprint import fingerprint, short_digest
from tokenloom_worker.checkpoint.resolve import resolve
from tokenloom_worker.engine.sampler import sample
from tokenloom_worker.engine.sequence import Rules, Sequence
from tokenloom_worker.kernels.cpu.graph import WEIGHT_FORMATS, CpuGraph
from tokenloom_worker.models import decoder
from tokenloom_worker.serving.served_model import ServedModel
from tokenloom_worker.settings import WorkerSettings
from tokenloom_worker.text.chat import ChatFormat
from tokenloom_worker.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CAPABILITIES = (
    pb.CAPABILITY_COMPLETION,
    pb.CAPABILITY_TOKENIZE,
    pb.CAPABILITY_BATCH_INVARIANT,
    pb.CAPABILITY_RESUME,
    pb.CAPABILITY_UPDATE,
)


def load(settings: WorkerSettings) -> ServedModel:
    started, names = time.monotonic(), settings.names()
    threads = settings.threads or max(1, resources.available_cores() // settings.neighbours)
    torch.set_num_threads(threads)  # torch only packs weights: its threads sleep from then on
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    folder = resolve(settings.model)
    generation_config = defaults.read_generation_config(folder)
    log.info("loading %s", settings.model)
    config = _read_config(folder)
    context = sizing.context_length(decoder.trained_positions(config), settings)
    with _blame(f"the tokenizer of {settings.model}"):
        pretrained = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer = Tokenizer(pretrained)
        chat_format = ChatFormat(pretrained, tokenizer) if pretrained.chat_template else None
    if tokenizer.size < config.vocab_size // 2:  # without its files, transformers makes a stub
        raise ServiceError(
            f"the tokenizer of {settings.model} has {tokenizer.size} tokens, and the model "
            f"{config.vocab_size}. Copy the tokenizer's files from its base model."
        )
    model = _read_weights(folder, config)

    vocab_size = min(tokenizer.size, config.vocab_size)
    declared = (pretrained.eos_token_id, config.eos_token_id, generation_config.get("eos_token_id"))
    end_ids = defaults.end_token_ids(vocab_size, *declared)
    info = pb.Model(
        names=names,
        vocab_size=vocab_size,
        architecture=config.model_type,
        dtype=str(model.dtype).removeprefix("torch."),
        model_fingerprint=fingerprint(model, pretrained, end_ids, threads),
        capabilities=[*_CAPABILITIES, *([pb.CAPABILITY_CHAT] if chat_format else [])],
        defaults=defaults.default_parameters(generation_config, vocab_size),
        end_token_ids=end_ids,
    )

    attention = decoder.attention_spec(model, context)
    graph = CpuGraph(attention, model.dtype, settings.step_tokens, threads)
    decoder.record(model, attention, graph)
    del model
    blocks, info.context_length = sizing.size_cache(
        context, graph.block_bytes, resources.available_memory_bytes(), settings
    )
    graph.allocate_cache(blocks)
    log.info("preparing kernels (the first start compiles them)")
    _try_out(graph, settings.model)
    info.numerics_id = short_digest(graph.numerics)
    info.load_time.GetCurrentTime()
    log.info(
        "loaded in %.1f s: %s, %d threads, context %d, cache for %d tokens",
        *(time.monotonic() - started, info.dtype, threads, info.context_length),
        blocks * BLOCK_TOKENS,
    )
    return ServedModel(info, tokenizer, chat_format, graph, blocks)


def _read_config(folder: Path) -> Any:
    with _blame(folder / "config.json"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if feature := decoder.missing_feature(config):
        raise ServiceError(f"cannot serve {folder}: tokenloom does not support {feature}")
    return config


def _read_weights(folder: Path, config: Any) -> Any:
    with _blame(f"the weights in {folder}"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype="auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            # Read apart: transformers refuses values in that file which are fine for serving.
            generation_config=transformers.GenerationConfig(),
        )
    # transformers only warns: it makes up what is missing, and drops what is left over.
    faults = {
        "missing": report["missing_keys"],
        "of the wrong shape": [name for name, *_ in report["mismatched_keys"]],
        "unused": [name for name in report["unexpected_keys"] if name.startswith("model.layers.")],
    }
    for fault, names in faults.items():
        if names:
            raise ServiceError(
                f"{folder} does not match its config.json: {len(names)} weights are {fault}, "
                f"such as {', '.join(sorted(names)[:4])}"
            )
    if model.dtype not in WEIGHT_FORMATS:
        raise ServiceError(f"cannot serve {folder}: tokenloom does not support {model.dtype}")
    return model.requires_grad_(False)


def _try_out(graph: CpuGraph, name: str) -> None:
    """Samples one token. That compiles the kernels too, so no request waits for it."""
    sequence = Sequence([0], Rules(max_tokens=1, temperature=1), credit=1)
    logits = graph.forward([Chunk(sequence.token_ids, 0, [0], wants_logits=True)])
    if sample(logits[0], sequence) is None:
        raise ServiceError(f"{name} gives NaN or infinite logits: its weights are damaged")


@contextmanager
def _blame(what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and its readers raise every kind
        cause = " ".join(str(error).split())
        raise ServiceError(f"cannot load {what}: {type(error).__name__}: {cause}") from error
