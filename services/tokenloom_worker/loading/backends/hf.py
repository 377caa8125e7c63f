"""Runs a model in transformers, in the fastest way that computes it correctly."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from tokenloom_worker import numerics
from tokenloom_worker.checkpoint.config import Kind
from tokenloom_worker.kernels.interface import ImageUse
from tokenloom_worker.loading.adapters.fitting import targets_of
from tokenloom_worker.loading.adapters.stored import StoredAdapter
from tokenloom_worker.loading.backends import pooling
from tokenloom_worker.loading.backends.backend import Backend
from tokenloom_worker.loading.checkpoint import Checkpoint
from tokenloom_worker.models.hf import generic
from tokenloom_worker.models.hf.adapters import MixedBatches, adaptable_shapes
from tokenloom_worker.models.hf.cpu_products import pack_weights, speed_up_16_bit_products
from tokenloom_worker.models.hf.encoders.encoder import Encoder
from tokenloom_worker.models.hf.encoders.encoder_decoder import EncoderDecoder, decoder_prefix
from tokenloom_worker.models.hf.paged import Paged

# Part of `numerics_id`, and so of the format under which replicas exchange blocks. Raise it when
# models/hf rounds differently, or exports other bytes for a block.
_REVISION = 3


def build(
    checkpoint: Checkpoint, adapters: Sequence[StoredAdapter] = (), images: ImageUse | None = None
) -> Backend:
    model, placement = checkpoint.model, checkpoint.placement
    targets = targets_of(adapters, adaptable_shapes(model)) if adapters else None
    if not placement.on_gpu:
        speed_up_16_bit_products(model)
    elif native := getattr(torch.backends, "python_native", None):
        # Newer releases of torch run some products through Triton, which may be what has failed.
        native.triton.enabled = False

    def backend(description: str, **parts: Any) -> Backend:
        versions = f"transformers {transformers.__version__} {torch.__version__}"
        name = numerics.name(f"{versions} {placement.device.type}", description, _REVISION)
        return Backend(description=description, arithmetic=model.dtype, numerics=name, **parts)

    if checkpoint.kind == Kind.ENCODER:
        encoder = pooling.encoder_of(checkpoint)
        if not placement.on_gpu:
            anchor = checkpoint.text.tokenizer.anchor
            pack_weights(model, lambda: len(encoder.embed([anchor])) == 1)
        return backend("transformers' encoder", encoder=encoder)
    if checkpoint.kind == Kind.ENCODER_DECODER:
        network = EncoderDecoder(model, decoder_prefix(model.config, checkpoint.generation_config))
        encoder = Encoder(model.get_encoder())
        return backend("transformers, one sequence at a time", network=network, encoder=encoder)
    causal, how = generic.network_for(model, checkpoint.vocab_size)
    mixed = MixedBatches(causal, model, targets) if targets else None
    description = f"transformers, {how}, as {checkpoint.why_not_tuned}"
    built = backend(description, network=mixed or causal, adapters=mixed)
    if images and isinstance(causal, Paged):
        causal.both_ways_layers = images.both_ways_layers
    elif images and images.both_ways_layers:
        built.why_no_images = f"attention within an image cannot run in transformers {how}"
    return built
