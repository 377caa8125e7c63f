"""The tuned decoder: any DecoderSpec's forward pass, written once against the kernel interface.

In a split model each buffer has one rank's columns, and every product reads them all joined.
"""

from typing import Generic

from tokenloom_worker.kernels.interface import AttentionShape, Graph, Matrix, Rotations, Rows
from tokenloom_worker.models.rope import rotations
from tokenloom_worker.models.shards import Shard
from tokenloom_worker.models.spec import (
    AttentionSpec,
    DecoderSpec,
    LinearSpec,
    MlpSpec,
    NormSpec,
    RopeSpec,
)
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.resources import return_freed_memory


def attention_shape(spec: DecoderSpec, context: int, ranks: int) -> AttentionShape:
    first = next(spec.attentions())
    return AttentionShape(
        query_heads=first.query.outputs // first.head_dim // ranks,
        kv_heads=first.key.outputs // first.head_dim // ranks,
        head_dim=first.head_dim,
        windows=tuple(layer.attention.window for layer in spec.layers),
        context=context,
    )


def record(weights: DecoderWeights, shard: Shard, context: int, graph: Graph[Matrix, Rows]) -> None:
    """Describes the pass to `graph`. Each tensor is read, packed and let go before the next."""
    _Recorder(weights, shard, context, graph).record()


class _Recorder(Generic[Matrix, Rows]):
    def __init__(
        self, weights: DecoderWeights, shard: Shard, context: int, graph: Graph[Matrix, Rows]
    ) -> None:
        self._weights, self._spec, self._shard = weights, weights.spec, shard
        self._context, self._graph = context, graph
        self._rotations: dict[RopeSpec | None, Rotations | None] = {None: None}
        self._buffers: dict[tuple[str, int], Rows] = {}
        self._own_width = shard.width_of(self._spec.width)
        self._hidden = graph.rows(self._own_width)  # the residual stream

    def record(self) -> None:
        spec, graph = self._spec, self._graph
        # The largest matrices come first, while there is most room for their temporaries.
        table, head = self._embedding_and_head()
        graph.embed(table, self._hidden, spec.embedding_scale)
        for index, layer in enumerate(spec.layers):
            self._attention(index, layer.attention)
            self._mlp(layer.mlp)
            return_freed_memory()
        last, norm = graph.joined(self._hidden, spec.width), self._weights.norm(spec.final_norm)
        graph.output(last, norm, head, spec.logit_scale, spec.logit_softcap)

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        spec, weights, shard = self._spec, self._weights, self._shard
        whole = weights.linear(spec.embedding)
        table = self._graph.pack(weights.format_of(spec.embedding), shard.inputs(whole))
        if not weights.tied:
            del whole
            return table, self._matrix(spec.head)
        if shard.count == 1:
            return table, table
        return table, self._graph.pack(weights.format_of(spec.embedding), shard.outputs(whole))

    def _attention(self, index: int, attention: AttentionSpec) -> None:
        graph, weights, shard = self._graph, self._weights, self._shard
        projections = (attention.query, attention.key, attention.value)
        parts = (shard.heads(weights.linear(projection)) for projection in projections)
        matrix = graph.pack(weights.format_of(attention.query), *parts)
        qkv = self._rows("qkv", sum(p.outputs for p in projections) // shard.count)
        attended = self._rows("attended", attention.query.outputs // shard.count)
        norms = None
        if attention.query_norm and attention.key_norm:
            norms = weights.norm(attention.query_norm), weights.norm(attention.key_norm)
        if attention.rope and attention.rope not in self._rotations:
            self._rotations[attention.rope] = rotations(attention.rope, self._context)

        graph.linear(self._normed(attention.norm), matrix, qkv)
        graph.rotate_and_cache(qkv, index, norms, self._rotations[attention.rope])
        graph.attend(qkv, index, attended, attention.scale, attention.softcap)
        self._add_to_residual(attended, attention.output, attention.output_norm)

    def _mlp(self, mlp: MlpSpec) -> None:
        weights, shard = self._weights, self._shard
        parts = (shard.outputs(weights.linear(part)) for part in (mlp.gate, mlp.up))
        matrix = self._graph.pack_gated(weights.format_of(mlp.gate), *parts)
        gated = self._rows("gated", shard.width_of(mlp.up.outputs))

        self._graph.gated_linear(self._normed(mlp.norm), matrix, gated, mlp.activation)
        self._add_to_residual(gated, mlp.down, mlp.output_norm)

    def _normed(self, norm: NormSpec) -> Rows:
        width, graph = self._spec.width, self._graph
        normed = self._rows("normed", width)
        graph.rms_norm(graph.joined(self._hidden, width), self._weights.norm(norm), normed)
        return normed

    def _add_to_residual(self, part: Rows, projection: LinearSpec, norm: NormSpec | None) -> None:
        graph, scale = self._graph, self._spec.residual_scale
        x, matrix = graph.joined(part, projection.inputs), self._matrix(projection)
        if norm is None:
            graph.add_linear(x, matrix, self._hidden, scale)
            return
        graph.linear(x, matrix, branch := self._rows("branch", self._own_width))
        whole = graph.joined(branch, self._spec.width)
        graph.add_norm(whole, self._weights.norm(norm), self._hidden, scale)

    def _matrix(self, linear: LinearSpec) -> Matrix:
        own = self._shard.outputs(self._weights.linear(linear))
        return self._graph.pack(self._weights.format_of(linear), own)

    def _rows(self, purpose: str, width: int) -> Rows:
        """Layers share their buffers."""
        if (purpose, width) not in self._buffers:
            self._buffers[purpose, width] = self._graph.rows(width)
        return self._buffers[purpose, width]
