"""OLMo 2 and 3: norms after attention and the MLP, not before, and QK norms over all heads.

OLMo 3 has a window in most layers, and a RoPE for each type of layer.
"""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.rope import rope_of
from tokenloom_worker.models.spec import AttentionSpec, DecoderSpec, MlpSpec


def spec(config: Any) -> DecoderSpec:
    parts = Parts(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    queries = config.num_attention_heads * parts.head_dim
    keys = config.num_key_value_heads * parts.head_dim

    def attention(index: int) -> AttentionSpec:
        kind = config.layer_types[index] if config.model_type == "olmo3" else None
        return parts.attention(
            index,
            norm=None,
            rope=rope_of(config, parts.head_dim, kind),
            window=parts.window(index) if kind else None,
            query_norm=parts.norm(index, "self_attn.q_norm", queries),
            key_norm=parts.norm(index, "self_attn.k_norm", keys),
            output_norm=parts.norm(index, "post_attention_layernorm"),
        )

    def mlp(index: int) -> MlpSpec:
        after = parts.norm(index, "post_feedforward_layernorm")
        return parts.mlp(index, norm=None, output_norm=after)

    return parts.decoder(attention, mlp)
