"""GLM-4.5 to 4.7, and the text half of GLM-4.5V."""

import gguf

from tokenloom_worker.checkpoint.gguf.architectures.header import (
    Config,
    Header,
    common,
    unsupported,
)
from tokenloom_worker.checkpoint.gguf.architectures.layers import Architecture
from tokenloom_worker.checkpoint.gguf.architectures.rope import rope_parameters

_NAMES = {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
}


def _config(header: Header) -> Config:
    if header.count("expert_gating_func", 0) not in (0, gguf.ExpertGatingFuncType.SIGMOID):
        raise unsupported("a GLM whose router has no sigmoid")
    count, chosen = header.experts()
    return common(header, "glm4_moe") | {
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope_parameters(header),
        "use_qk_norm": header.has("attn_q_norm.weight"),
        "first_k_dense_replace": header.count("leading_dense_block_count", 0),
        "n_routed_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": header.count("expert_feed_forward_length"),
        "n_shared_experts": header.count("expert_shared_count", 0),
        "n_group": header.count("expert_group_count", 0) or 1,
        "topk_group": header.count("expert_group_used_count", 0) or 1,
        "norm_topk_prob": bool(header.get("expert_weights_norm")),
        "routed_scaling_factor": header.number("expert_weights_scale", 0) or 1.0,
        "num_nextn_predict_layers": 0,
    }


GLM4_MOE = Architecture(_config, names=_NAMES)
