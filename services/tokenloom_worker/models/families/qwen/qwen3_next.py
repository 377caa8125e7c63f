"""Qwen3-Next: Qwen3.5-MoE with the recurrence's four projections fused into two."""

from typing import Any

from tokenloom_worker.models.families.qwen.qwen3_5 import HybridParts
from tokenloom_worker.models.families.qwen.qwen3_moe import has_experts
from tokenloom_worker.models.spec import DecoderSpec, DeltaNetSpec, FusedRows


class _NextParts(HybridParts):
    def delta_net(self, index: int, **fields: Any) -> DeltaNetSpec:
        """Both matrices hold all that belongs to one key head, then all of the next one's."""
        config, stem = self.config, f"model.layers.{index}.linear_attn"
        groups, key = config.linear_num_key_heads, config.linear_key_head_dim
        heads = config.linear_num_value_heads // groups
        values = heads * config.linear_value_head_dim
        q, k, v, z = FusedRows.split(key, key, values, values, groups=groups)
        b, a = FusedRows.split(heads, heads, groups=groups)
        qkv = FusedRows(q.total, groups, q.spans + k.spans + v.spans)
        return super().delta_net(
            index,
            qkv=self.fused(f"{stem}.in_proj_qkvz", qkv),
            gate=self.fused(f"{stem}.in_proj_qkvz", z),
            beta=self.fused(f"{stem}.in_proj_ba", b),
            decay=self.fused(f"{stem}.in_proj_ba", a),
            **fields,
        )


def spec(config: Any) -> DecoderSpec:
    parts = _NextParts(config)
    return parts.decoder(
        parts.mixer,
        lambda index: (
            parts.routed_and_shared(index, config.norm_topk_prob)
            if has_experts(config, index)
            else parts.mlp(index)
        ),
    )
