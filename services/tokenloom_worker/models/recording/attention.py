"""The sublayers that look at earlier tokens. Each returns the input of its output projection."""

import numpy as np
import torch

from tokenloom_worker.kernels.interface import Activation, Indexer, Matrix, Norm, Rotations, Rows
from tokenloom_worker.models.recording.recorder import Recorder
from tokenloom_worker.models.rope import rotations
from tokenloom_worker.models.spec import AttentionSpec, DeltaNetSpec, IndexerSpec, RopeSpec


def attend(r: Recorder[Matrix, Rows], index: int, attention: AttentionSpec, x: Rows) -> Rows:
    graph, weights, shard = r.graph, r.weights, r.shard
    projections = [p for p in (attention.query, attention.key, attention.value) if p]
    matrix = r.side_by_side(shard.heads, *projections)
    qkv = r.rows("qkv", sum(p.outputs for p in projections) // shard.count)
    attended = r.rows("attended", attention.query.outputs // shard.count)

    graph.linear(x := r.normed(x, attention.norm), matrix, qkv)
    norms = _norm_heads(r, attention, qkv)
    if growth := attention.query_growth:
        queries = graph.columns(qkv, 0, attention.query.outputs // shard.count)
        graph.scale(queries, 1, r.tables.setdefault(growth, _growth(*growth, r.context)))
    graph.rotate_and_cache(qkv, index, norms, rotations_of(r, attention.rope))
    if attention.indexer:
        _select(r, index, attention.indexer, x, rotations_of(r, attention.rope))
    sinks = None
    if attention.sinks:
        sinks = weights.tensor(attention.sinks).chunk(shard.count)[shard.index]
    graph.attend(qkv, index, attended, attention.scale, attention.softcap, sinks)
    if attention.gate:
        graph.gate(attended, r.product("gate", x, attention.gate), Activation.SIGMOID)
    return attended


def recur(r: Recorder[Matrix, Rows], index: int, net: DeltaNetSpec, x: Rows) -> Rows:
    graph, weights, width = r.graph, r.weights, net.gate.outputs
    projections = (net.qkv, net.beta, net.decay, net.gate)
    matrix = r.side_by_side(r.shard.outputs, *projections)
    gate_column = sum(projection.outputs for projection in projections[:-1])
    inputs, out = r.rows("qkv", gate_column + width), r.rows("attended", width)
    # In float64 and rounded, which hides the differences between processors.
    rates = weights.tensor(net.decay_log).double().exp().float()

    graph.linear(r.normed(x, net.norm), matrix, inputs)
    convolution = weights.tensor(net.convolution).flatten(1)
    graph.recur(inputs, index, out, convolution, rates, weights.tensor(net.decay_bias))
    r.norm_in_place(out, width, net.head_norm)
    graph.gate(out, graph.columns(inputs, gate_column, width), net.gate_activation)
    return out


def rotations_of(r: Recorder[Matrix, Rows], rope: RopeSpec | None) -> Rotations | None:
    if rope and rope not in r.tables:
        r.tables[rope] = rotations(rope, r.context)
        if r.spec.long_after and r.spec.long_after < r.context:
            long = rotations(rope.long or rope, r.context)
            r.tables[rope] = np.concatenate([r.tables[rope], long])
    return r.tables.get(rope)


def _norm_heads(
    r: Recorder[Matrix, Rows], attention: AttentionSpec, qkv: Rows
) -> tuple[Norm, Norm] | None:
    """Returns the usual pair of norms, which RoPE's kernel applies, and records any others."""
    query, key, fused = attention.query_norm, attention.key_norm, None
    if query and key and query.width == key.width == attention.head_dim:
        fused, query, key = (r.weights.norm(query), r.weights.norm(key)), None, None
    first, projections = 0, (attention.query, attention.key, attention.value)
    for projection, norm in zip(projections, (query, key, attention.value_norm), strict=True):
        width = projection.outputs // r.shard.count if projection else 0
        if norm and width:
            r.norm_in_place(r.graph.columns(qkv, first, width), width, norm)
        first += width
    return fused


def _select(
    r: Recorder[Matrix, Rows], index: int, spec: IndexerSpec, x: Rows, table: Rotations | None
) -> None:
    assert table is not None
    projected = r.product("indexer", x, spec.projection)
    queries = spec.projection.outputs - spec.key_norm.width
    r.norm_in_place(r.graph.columns(projected, 0, queries), queries, spec.query_norm)
    norm = r.weights.norm(spec.key_norm)
    indexer = Indexer(key_norm=norm, rotations=table, group=spec.group, chosen=spec.chosen)
    r.graph.select(projected, index, indexer)


def _growth(beta: float, period: int, context: int) -> torch.Tensor:
    return (1 + beta * (torch.arange(context) // period).double().log1p()).float()
