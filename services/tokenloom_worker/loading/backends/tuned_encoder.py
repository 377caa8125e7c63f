"""Moves an encoder to our kernels, if they compute what transformers does."""

import logging

import torch

from tokenloom_worker.loading.checkpoint import Checkpoint
from tokenloom_worker.models.encoder import TunedEncoder, free_layers
from tokenloom_worker.models.hf.encoder import Encoder
from tokenloom_worker.models.spec import UnsupportedError

log = logging.getLogger(__name__)

_TRIAL_TEXT = "The old road runs past 3 houses, a stone bridge and the field where birds gather."
_TOLERANCE = 1e-4  # of the largest state. Rounding alone gives about a hundredth of this


def build(checkpoint: Checkpoint, encoder: Encoder) -> TunedEncoder | None:
    """None if transformers is to run it. Otherwise this frees the layers of `encoder.module`."""
    body = encoder.module.base_model
    try:
        tuned = TunedEncoder(body, checkpoint.placement.threads)
    except UnsupportedError as lack:
        log.info("transformers runs this encoder, as the tuned encoder lacks %s", lack)
        return None
    ids = checkpoint.text.tokenizer.encode_prompt(_TRIAL_TEXT)
    ids = ids[: body.config.max_position_embeddings // 2]
    inputs = [ids, ids[:3]]
    kinds = getattr(body.config, "type_vocab_size", 0)
    types = [[index % kinds for index in range(len(row))] for row in inputs] if kinds else None
    expected = torch.cat(Encoder(body).states(inputs, types))
    error = (torch.cat(tuned.states(inputs, types)) - expected).abs().max() / expected.abs().max()
    if not error <= _TOLERANCE:
        log.warning(
            "transformers runs this encoder, as the tuned encoder's states differ by %.1e", error
        )
        return None
    free_layers(body)
    return tuned
