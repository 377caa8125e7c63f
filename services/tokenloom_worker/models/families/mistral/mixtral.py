"""Mixtral: Mistral with experts."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.families.parts.experts import experts, moe, router
from tokenloom_worker.models.spec import DecoderSpec, MoeSpec


def spec(config: Any) -> DecoderSpec:
    parts, count, inner = Parts(config), config.num_local_experts, config.intermediate_size

    def mlp(index: int) -> MoeSpec:
        stem = f"model.layers.{index}.block_sparse_moe"
        routed = experts(parts, f"{stem}.experts", count, inner, ("w1", "w3", "w2"))
        return moe(parts, index, router(parts, f"{stem}.gate", count), routed)

    return parts.decoder(
        lambda index: parts.attention(index, window=config.sliding_window),
        mlp,
        renames=((".block_sparse_moe.", ".mlp."),),
    )
