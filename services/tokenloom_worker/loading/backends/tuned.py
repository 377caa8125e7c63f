"""Builds the tuned decoder, on each rank of a split model. Only a GPU's imports Triton."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from tokenloom_service.findings import Finding
from tokenloom_worker import numerics
from tokenloom_worker.checkpoint.faults import explaining
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.stored import StoredModel
from tokenloom_worker.checkpoint.tensors import FileTensors, ModelTensors, TensorSource, zero_biases
from tokenloom_worker.kernels.cpu.full_graph import FullCpuGraph
from tokenloom_worker.kernels.cpu.graph import CpuGraph
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import ImageUse
from tokenloom_worker.loading.backends.backend import Backend
from tokenloom_worker.loading.gguf import weights_as_stored
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.loading.weight_cache.packed import PackedWeights
from tokenloom_worker.models import decoder
from tokenloom_worker.models.adapters import Targets
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.rope import rotations
from tokenloom_worker.models.shards import Shard
from tokenloom_worker.models.spec import LinearSpec
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.ranks.group import Ranks
from tokenloom_worker.ranks.start import start_ranks

if TYPE_CHECKING:
    from tokenloom_worker.kernels.cuda.graph import CudaGraph

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    context: int
    step_tokens: int
    cache_dtype: str = "float32"  # a GPU's cache has the weights' dtype instead


def open_weights(stored: StoredModel, quantize: str) -> tuple[DecoderWeights, list[Finding]]:
    """Reads no weights, unless there is an adapter: peft merges only into a whole model."""
    assert stored.dtype
    if (gguf := stored.gguf) and stored.as_stored:
        weights = weights_as_stored(gguf, decoder_spec(stored.config))
        return weights, weights.findings()
    chosen = WeightFormat.of(stored.dtype) if quantize == "none" else WeightFormat.named(quantize)
    config, findings = stored.config, None
    packing = quantised.packing_of(config)
    source: TensorSource = (
        gguf.source(encoded=False) if gguf else FileTensors(stored.files[0], packing)
    )
    if stored.source.adapter:
        model, findings = stored.read_whole(torch.device("cpu"))
        config, source = model.config, ModelTensors(model)
    spec = decoder_spec(config)
    if packing:
        spec = replace(spec, ignored=(*spec.ignored, *zero_biases(source)))
    tables = {spec.embedding, spec.head}

    def format_of(matrix: LinearSpec) -> WeightFormat:
        """Four bits would cost the embedding and the head much more accuracy than the rest."""
        return WeightFormat.INT8 if chosen is WeightFormat.INT4 and matrix in tables else chosen

    weights = DecoderWeights(spec, source, stored.dtype, format_of, stored.as_stored)
    return weights, weights.findings() if findings is None else findings


def build(
    weights: DecoderWeights,
    stored: StoredModel,
    quantize: str,
    placement: Placement,
    limits: Limits,
    vocab_size: int,
    cached: PackedWeights | None = None,
    targets: Targets | None = None,
    images: ImageUse | None = None,
) -> Backend:
    """`weights` are rank 0's. Every other rank opens `stored` for itself."""
    log.info("preparing kernels (a first start compiles them, which pauses the load)")
    if (count := placement.ranks) > 1:
        size = weights.packed_bytes() / count / 2**20
        log.info("splitting it between %d ranks, each of which holds %.0f MiB", count, size)
    graph = start_ranks(
        count,
        placement.device,
        partial(record, weights, placement, limits, cached=cached, targets=targets, images=images),
        partial(_open_and_record, stored, quantize, placement, limits, cached),
    )
    split = "" if count == 1 else f", split between {count} ranks"
    if isinstance(graph, CpuGraph):
        # Unnamed when it rounds nothing, as in the releases that had no other cache.
        rounding = [] if limits.cache_dtype == "float32" else [f"{limits.cache_dtype} cache"]
        return Backend(
            description=f"the tuned decoder{split}",
            arithmetic=torch.float32,
            numerics=numerics.name("cpu", *_numerics_of(weights), *rounding),
            network=graph,
            adapters=targets,
            batch_invariant=True,
            ranks=graph.ranks,
        )

    from tokenloom_worker.engine.sampling.device_readout import DeviceRunner
    from tokenloom_worker.loading.backends import on_gpu

    invariant = on_gpu.try_largest_step(graph, vocab_size, min(limits.step_tokens, limits.context))
    return Backend(
        description=f"the tuned decoder for GPUs{split}",
        arithmetic=graph.dtype,
        # A shard's matrices are narrower, so they may get other tiles.
        numerics=numerics.name("cuda", graph.device.kind, count, *_numerics_of(weights)),
        network=graph,
        batch_invariant=invariant,
        device_runner=DeviceRunner(graph, vocab_size),
        ranks=graph.ranks,
        free_gpu_bytes=graph.ranks.everywhere(on_gpu.free_bytes, graph, placement),
    )


def record(
    weights: DecoderWeights,
    placement: Placement,
    limits: Limits,
    ranks: Ranks,
    cached: PackedWeights | None = None,
    targets: Targets | None = None,
    images: ImageUse | None = None,
) -> "CpuGraph | CudaGraph":
    assert not ((targets or images) and (placement.on_gpu or ranks.count > 1))
    if placement.on_gpu:
        from tokenloom_worker.loading.backends import on_gpu

        placement.select_card()
        placement.check_room(weights.packed_bytes() // ranks.count)
        return on_gpu.build(weights, limits.context, limits.step_tokens, placement.device, ranks)
    shape = decoder.cache_shape(weights.spec, limits.context, ranks.count)
    shape = replace(shape, dtype=limits.cache_dtype)
    graph = FullCpuGraph(shape, limits.step_tokens, placement.threads, ranks)
    shard = Shard(ranks.index, ranks.count)
    if cached:
        cached.attach(weights, shard)
    decoder.record(weights, shard, limits.context, graph, targets=targets, images=images)
    return graph


def _open_and_record(
    stored: StoredModel,
    quantize: str,
    first: Placement,
    limits: Limits,
    cached: PackedWeights | None,
    ranks: Ranks,
) -> tuple["CpuGraph | CudaGraph", torch.device]:
    (placement := first.of_rank(ranks.index)).configure_libraries()
    with explaining("weights", "loading its shard"):
        weights, _ = open_weights(stored, quantize)  # rank 0 has reported the findings
        return record(weights, placement, limits, ranks, cached), placement.device


def _numerics_of(weights: DecoderWeights) -> tuple[str, str]:
    spec, digest = weights.spec, hashlib.sha256()
    # RoPE's frequencies come from torch, whose last bit can depend on the processor.
    ropes = dict.fromkeys(attention.rope for attention in spec.attentions() if attention.rope)
    for rope in [*ropes, *(rope.long for rope in ropes if rope.long)]:
        digest.update(rotations(rope, 2)[1].tobytes())
    formats = [f"torch.{weights.format_of(matrix).label}" for matrix in spec.matrices()]
    return " ".join(formats if len(set(formats)) > 1 else formats[:1]), digest.hexdigest()
