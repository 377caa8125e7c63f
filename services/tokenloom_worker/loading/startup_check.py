"""Tries a model before anyone can use it. That compiles the kernels too."""

from itertools import islice

import numpy as np
import torch

from tokenloom_service.findings import CHECKPOINT, SETUP, Fault
from tokenloom_worker.batch import BLOCK_TOKENS, Chunk, Floats
from tokenloom_worker.engine.sampling.sampler import sample
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.loading.backends.backend import Backend
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.models.trial import run_alone
from tokenloom_worker.numerics import dtype_name

_TRIAL_TOKENS = 4


def overflow_fault(backend: Backend) -> Fault:
    """Explains NaN or infinite outputs from finite weights."""
    arithmetic, network = backend.arithmetic, backend.network
    if arithmetic == torch.float16:
        message = "the model gives NaN or infinite values: its activations overflow float16"
        return Fault("generation", message, "Serve it with --dtype bfloat16 or float32.", SETUP)
    if network and network.cache.spec.dtype == "float16":
        message = (
            "the model gives NaN or infinite values: its keys or values overflow the float16 "
            "KV cache, or its weights are at fault"
        )
        remedy = "Serve it with --kv-cache-dtype float32, or run `tokenloom doctor` on it."
        return Fault("generation", message, remedy, SETUP)
    message = (
        "the model gives NaN or infinite values although it computes in "
        f"{dtype_name(arithmetic)}: its weights are at fault, not the dtype"
    )
    remedy = "Run `tokenloom doctor` on it to find the layer."
    return Fault("generation", message, remedy, CHECKPOINT)


def trial_embedding(model: LoadedModel) -> Floats:
    """Empty for a model whose states are not one vector for each token, such as Gemma 3n."""
    ids = model.tokenizer.encode_prompt("Hi")[: min(model.info.context_length, BLOCK_TOKENS)]
    if model.backend.encoder:
        return model.backend.encoder.embed([ids])[0]
    assert model.backend.network
    sequence = Sequence(ids, SamplingParams(max_tokens=0), credit=1)
    try:
        model.backend.network.forward(
            [Chunk(ids, 0, [0], False, wants_states=True, sequence=sequence)]
        )
    except NotImplementedError:
        return np.empty(0)
    return model.backend.network.final_states()[-1]


def generates(model: LoadedModel) -> bool:
    """Whether a short answer has finite logits. True for a model that gives no answers."""
    if not (model.backend.network and model.chat_format):
        return True
    context = model.info.context_length
    steps = min(_TRIAL_TOKENS, context - 1)
    prompt = model.chat_format.example_ids[steps - context :]
    sequence = Sequence(prompt, SamplingParams(max_tokens=steps, temperature=1), credit=steps)
    for logits in islice(run_alone(model.backend.network, sequence), steps):
        if (token_id := sample(logits[: model.info.vocab_size], sequence)) is None:
            return False
        sequence.token_ids.append(token_id)
    return True
