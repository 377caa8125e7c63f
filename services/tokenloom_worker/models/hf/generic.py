"""Chooses how to run a causal model that the tuned decoder cannot.

Calling it as `generate` does is always right. A faster way is taken only if nothing in the model
rules it out, and a trial then gives the same logits.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tokenloom_worker.batch import Chunk, Floats, Network
from tokenloom_worker.models.hf.cpu_products import pack_weights
from tokenloom_worker.models.hf.paged import Paged
from tokenloom_worker.models.hf.per_sequence import PerSequence, length_dependent_rotaries
from tokenloom_worker.models.trial import relative_error

_PAGED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Short chunks come late, where the loss of a convolution's or a recurrence's state shows most.
_TRIAL_CHUNKS = ((0, 6), (6, 8), (8, 9))


@dataclass
class _TrialSequence:
    token_ids: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    state: Any = None


def network_for(model: Any, vocab_size: int) -> tuple[Network, str]:
    """The network, and in a few words how it runs."""
    plain = PerSequence(model)
    if length_dependent_rotaries(model):
        return plain, "one sequence at a time"
    expected = _trial(plain, vocab_size)
    if _attention_is_replaceable(model):
        original = model.config._attn_implementation
        paged = Paged(model)
        if _agrees(paged, expected, vocab_size, model.dtype):
            if model.device.type == "cpu":
                pack_weights(model, lambda: _agrees(paged, expected, vocab_size, model.dtype))
            return paged, "batched over the paged cache"
        model.set_attn_implementation(original)
    chunked = PerSequence(model, takes_chunks=True)
    if _agrees(chunked, expected, vocab_size, model.dtype):
        return chunked, "one sequence at a time"
    return plain, "one sequence at a time, each prompt in one pass"


def _attention_is_replaceable(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    return (
        model.is_backend_compatible()
        and not getattr(model, "_is_stateful", False)
        and set(getattr(config, "layer_types", None) or ()) <= _PAGED_LAYERS
        # Llama 4 scales by a position that it takes from its own cache, further on than a trial.
        and not getattr(config, "attn_temperature_tuning", False)
    )


def _agrees(network: Network, expected: Floats, vocab_size: int, dtype: torch.dtype) -> bool:
    try:
        logits = _trial(network, vocab_size)
    except Exception:  # the model was not written to be called in this way
        return False
    return relative_error(logits, expected) < (1e-3 if dtype == torch.float32 else 0.1)


def _trial(network: Network, vocab_size: int) -> Floats:
    """Two sequences side by side, in chunks. Returns the logits after each chunk."""
    network.allocate_cache(2)
    ids = np.random.default_rng(0).integers(vocab_size // 8, vocab_size // 2, (2, 9)).tolist()
    sequences = [_TrialSequence() for _ in ids]
    rows = []
    for start, end in _TRIAL_CHUNKS:
        chunks = []
        for block, sequence in enumerate(sequences):
            sequence.token_ids.extend(tokens := ids[block][start:end])
            chunks.append(Chunk(tokens, start, [block], wants_logits=True, sequence=sequence))
        rows.append(network.forward(chunks)[:, :vocab_size])
    return np.concatenate(rows)
