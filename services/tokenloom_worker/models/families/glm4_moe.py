"""GLM-4.5, and the text half of GLM-4.5V: routed and shared experts after the first layers."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.families.parts.experts import experts, moe, router
from tokenloom_worker.models.spec import (
    BranchesSpec,
    DecoderSpec,
    LinearSpec,
    MlpSpec,
    Precision,
    TensorSpec,
)


def spec(config: Any) -> DecoderSpec:
    parts = Parts(config, qkv_bias=config.attention_bias, partial_rope=True)
    count, inner = config.n_routed_experts, config.moe_intermediate_size
    has_norms = config.model_type == "glm4_moe" and config.use_qk_norm

    def mlp(index: int) -> MlpSpec | BranchesSpec:
        if index < config.first_k_dense_replace:
            return parts.mlp(index)
        stem = f"model.layers.{index}.mlp"
        choice = router(
            parts,
            f"{stem}.gate",
            count,
            scores=LinearSpec(f"{stem}.gate", count, parts.width, precision=Precision.FLOAT32),
            sigmoid=True,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            choice_bias=TensorSpec(f"{stem}.gate.e_score_correction_bias", (count,)),
            groups=config.n_group,
            open_groups=config.topk_group,
        )
        routed = moe(parts, index, choice, experts(parts, f"{stem}.experts", count, inner))
        if not config.n_shared_experts:
            return BranchesSpec((routed,))
        shared = parts.mlp(index, name="mlp.shared_experts", inner=inner * config.n_shared_experts)
        return BranchesSpec((routed, shared))

    # The layers that predict further tokens are stored as if they followed the last one.
    # A fine-tune may keep that layer's tensors and set the count to 0.
    last, further = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0) or 1
    ignored = [f"model.layers.{last + n}." for n in range(further)]
    if not config.n_shared_experts:  # transformers saves empty tensors for them
        ignored += [f"model.layers.{n}.mlp.shared_experts." for n in range(last)]
    return parts.decoder(
        lambda index: parts.attention(index, **parts.qk_norms(index) if has_norms else {}),
        mlp,
        ignored=tuple(ignored),
    )
