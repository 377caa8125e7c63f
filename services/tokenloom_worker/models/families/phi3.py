"""Phi-3, 3.5 and 4: fused projections, and often LongRoPE on a part of each head."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import AttentionSpec, DecoderSpec, FusedRows, MlpSpec


def spec(config: Any) -> DecoderSpec:
    parts, inner = Parts(config, partial_rope=True), config.intermediate_size
    queries = config.num_attention_heads * parts.head_dim
    keys = config.num_key_value_heads * parts.head_dim

    def attention(index: int) -> AttentionSpec:
        name = f"model.layers.{index}.self_attn.qkv_proj"
        q, k, v = (parts.fused(name, rows) for rows in FusedRows.split(queries, keys, keys))
        return parts.attention(index, query=q, key=k, value=v, window=config.sliding_window)

    def mlp(index: int) -> MlpSpec:
        name = f"model.layers.{index}.mlp.gate_up_proj"
        gate, up = (parts.fused(name, rows) for rows in FusedRows.split(inner, inner))
        return parts.mlp(index, gate=gate, up=up)

    return parts.decoder(attention, mlp)
