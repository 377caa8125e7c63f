"""The tuned decoder: any DecoderSpec's forward pass, written once against the kernel interface.

In a split model each buffer has one rank's columns, and every product reads them all joined.
"""

import math
from functools import cache

from tokenloom_worker import progress
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import (
    CacheShape,
    Graph,
    HeadsShape,
    ImageUse,
    Linear,
    Matrix,
    RecurrenceShape,
    Rows,
)
from tokenloom_worker.models.adapters import Targets
from tokenloom_worker.models.compiling import noting_compilation
from tokenloom_worker.models.recording.attention import attend, recur
from tokenloom_worker.models.recording.feed_forward import feed_forward
from tokenloom_worker.models.recording.recorder import Recorder
from tokenloom_worker.models.recording.residual import Residual, Streams
from tokenloom_worker.models.shards import Shard
from tokenloom_worker.models.spec import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    LayerInputSpec,
    LayerInputsSpec,
)
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.resources import return_freed_memory


def cache_shape(spec: DecoderSpec, context: int, ranks: int) -> CacheShape:
    def shape_of(part: AttentionSpec | DeltaNetSpec) -> HeadsShape | RecurrenceShape:
        if isinstance(part, DeltaNetSpec):
            heads = part.key_heads, part.value_heads, part.key_dim, part.value_dim
            return RecurrenceShape(*heads, taps=part.convolution.shape[-1])
        owner = part if part.cache_of is None else spec.layers[part.cache_of].attention
        assert isinstance(owner, AttentionSpec) and owner.key and owner.window == part.window
        queries, keys = (p.outputs // part.head_dim // ranks for p in (part.query, owner.key))
        index_values = 0
        if indexer := part.indexer:  # a token's own key, and its share of its group's
            index_values = indexer.key_norm.width + math.ceil(
                indexer.key_norm.width / indexer.group
            )
        return HeadsShape(queries, keys, part.head_dim, part.window, part.cache_of, index_values)

    long_after = spec.long_after if spec.long_after and spec.long_after < context else None
    return CacheShape(
        tuple(shape_of(layer.attention) for layer in spec.layers), context, long_after
    )


def record(
    weights: DecoderWeights,
    shard: Shard,
    context: int,
    graph: Graph[Matrix, Rows],
    task: str = "loading the layers",
    targets: Targets | None = None,
    images: ImageUse | None = None,
) -> None:
    """Describes the pass to `graph`. Each tensor is read, packed and let go before the next."""
    r = Recorder(weights, shard, context, graph, targets)
    total = sum(matrix.outputs * matrix.inputs for matrix in weights.distinct_matrices())
    with (
        noting_compilation() as note,
        progress.reporting(task, lambda: progress.percent(r.packed_weights, total) + note()),
    ):
        _record(r, images)


def _record(r: Recorder[Matrix, Rows], images: ImageUse | None) -> None:
    spec, weights = r.spec, r.weights
    mix = spec.final_mix
    residual = Streams(r, mix.norm.width // spec.width) if mix else Residual(r)
    # The largest matrices come first, while there is most room for their temporaries.
    table, head = _embedding_and_head(r)
    residual.embed(table, spec.embedding_scale, images)
    inputs = _layer_inputs(r, spec.layer_inputs, residual.own) if spec.layer_inputs else []
    for index, layer in enumerate(spec.layers):
        part, (first_mix, second_mix) = layer.attention, layer.mixes or (None, None)
        if isinstance(part, DeltaNetSpec):
            out = recur(r, index, part, residual.read(first_mix))
        else:
            out = attend(r, index, part, residual.read(first_mix))
        residual.add_product(out, part.output, part.output_norm)
        feed_forward(r, layer.mlp, residual.read(second_mix), residual)
        if layer.layer_input:
            _add_layer_input(r, layer.layer_input, inputs[index], residual)
        if layer.scale:
            r.graph.scale(residual.own, weights.tensor(layer.scale).item())
        if images and index < images.early_layers:
            r.graph.add_image_features(residual.own, index)
        return_freed_memory()
    norm = None if mix else weights.norm(spec.final_norm)
    r.graph.output(residual.read(mix), norm, head, spec.logit_scale, spec.logit_softcap)


def _embedding_and_head(r: Recorder[Matrix, Rows]) -> tuple[Matrix, Matrix]:
    spec, weights, shard = r.spec, r.weights, r.shard
    if shard.count == 1:
        table = r.matrix(spec.embedding)
        return table, table if weights.tied else r.matrix(spec.head)
    whole = cache(lambda: weights.linear(spec.embedding))

    def pack_table() -> Matrix:
        if not weights.keeps(spec.embedding):
            return r.graph.pack(weights.format_of(spec.embedding), shard.inputs(whole()))
        # Its blocks cannot be cut between ranks.
        columns = shard.inputs(Linear(weights.widened(spec.embedding)))
        return r.graph.pack(WeightFormat.FLOAT32, columns)

    def pack_tied_head() -> Matrix:
        return r.graph.pack(weights.format_of(spec.embedding), shard.outputs(whole()))

    table = r.packed("table", pack_table, spec.embedding)
    if weights.tied:
        return table, r.packed("tied head", pack_tied_head)
    whole.cache_clear()
    return table, r.matrix(spec.head)


def _layer_inputs(r: Recorder[Matrix, Rows], spec: LayerInputsSpec, embedded: Rows) -> list[Rows]:
    graph, width, each = r.graph, spec.projection.outputs, spec.norm.width
    graph.embed(r.matrix(spec.embedding), inputs := graph.rows(width), spec.embedding_scale)
    projected = r.product("layer inputs", embedded, spec.projection)
    graph.scale(projected, spec.projection_scale)
    r.norm_in_place(projected, width, spec.norm)
    graph.add(projected, inputs, 1)
    graph.scale(inputs, spec.scale)
    return [graph.columns(inputs, first, each) for first in range(0, width, each)]


def _add_layer_input(
    r: Recorder[Matrix, Rows], spec: LayerInputSpec, own: Rows, residual: Residual[Matrix, Rows]
) -> None:
    # A copy, since a product cannot read a view.
    gated, gate = r.rows("gated", spec.gate.outputs), r.product("gate", residual.own, spec.gate)
    r.graph.copy(own, gated)
    r.graph.gate(gated, gate, spec.activation)
    residual.add_product(gated, spec.output, spec.output_norm)
