"""Moves an encoder to our kernels, if they compute what transformers does."""

import logging
from dataclasses import replace
from typing import Any

import torch

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker import numerics
from tokenloom_worker.checkpoint.config import Kind
from tokenloom_worker.loading.backends import pooling
from tokenloom_worker.loading.backends.backend import Backend
from tokenloom_worker.loading.checkpoint import Checkpoint
from tokenloom_worker.models.encoder import TunedEncoder, free_layers
from tokenloom_worker.models.hf.encoders.classifier import Classifier
from tokenloom_worker.models.hf.encoders.encoder import Encoder
from tokenloom_worker.models.spec import UnsupportedError

log = logging.getLogger(__name__)

_TRIAL_TEXT = "The old road runs past 3 houses, a stone bridge and the field where birds gather."
_TOLERANCE = 1e-4  # of the largest state. Rounding alone gives about a hundredth of this


def build(checkpoint: Checkpoint, engine: str) -> Backend | None:
    """None if transformers is to run it. Otherwise this frees the layers of `checkpoint.model`."""
    if checkpoint.kind != Kind.ENCODER or engine == "transformers":
        return None
    encoder = pooling.encoder_of(checkpoint)
    body = getattr(encoder.module, "base_model", encoder.module)
    try:
        if isinstance(encoder, Classifier) and not encoder.head:
            raise UnsupportedError(f"the {type(encoder.module).__name__} architecture")
        tuned = TunedEncoder(body, checkpoint.placement.threads)
    except UnsupportedError as lack:
        _give_way(f"lacks {lack}", engine, logging.INFO)
        return None
    trial = checkpoint.text.tokenizer.encode_prompt(_TRIAL_TEXT)
    if not (error := _error(tuned, body, trial)) <= _TOLERANCE:
        _give_way(f"differs from transformers by {error:.1e}", engine, logging.WARNING)
        return None
    free_layers(body)
    # torch now only pools. Its idle threads would spin on the cores that the next batch needs.
    torch.set_num_threads(1)
    return Backend(
        description="the tuned encoder",
        arithmetic=torch.float32,
        numerics=numerics.name("cpu", "encoder"),
        encoder=replace(encoder, tuned=tuned),
    )


def _error(tuned: TunedEncoder, body: Any, ids: list[int]) -> float:
    """The largest difference in the states of two inputs, as a share of the largest state."""
    config = body.config
    ids = [id_ % config.vocab_size for id_ in ids[: config.max_position_embeddings // 2]]
    inputs, kinds = [ids, ids[:3]], getattr(config, "type_vocab_size", 0)
    types = [[index % kinds for index in range(len(row))] for row in inputs] if kinds else None
    expected = torch.cat(Encoder(body).states(inputs, types))
    difference = torch.cat(tuned.states(inputs, types)) - expected
    return float(difference.abs().max() / expected.abs().max())


def _give_way(why: str, engine: str, level: int) -> None:
    if engine == "tuned":
        message = f"--engine tuned needs the tuned encoder, which {why}"
        raise Fault("serving path", message, "Leave it out, or pass --engine transformers.", SETUP)
    log.log(level, "transformers runs this model, as the tuned encoder %s", why)
