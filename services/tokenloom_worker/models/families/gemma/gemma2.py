"""Gemma 2: norms on both sides of attention and the MLP, and capped scores and logits."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import AttentionSpec, DecoderSpec, MlpSpec


class GemmaParts(Parts):
    def __init__(self, config: Any) -> None:
        bias = config.attention_bias
        super().__init__(config, bias, bias, activation_key="hidden_activation", norm_offset=1.0)

    def attention(self, index: int, **fields: Any) -> AttentionSpec:
        return super().attention(
            index,
            window=self.window(index),
            scale=self.config.query_pre_attn_scalar**-0.5,
            output_norm=self.norm(index, "post_attention_layernorm"),
            **fields,
        )

    def mlp(self, index: int, **fields: Any) -> MlpSpec:
        return super().mlp(
            index,
            norm=self.norm(index, "pre_feedforward_layernorm"),
            output_norm=self.norm(index, "post_feedforward_layernorm"),
            **fields,
        )


def spec(config: Any) -> DecoderSpec:
    parts = GemmaParts(config)
    return parts.decoder(
        lambda index: parts.attention(index, softcap=config.attn_logit_softcapping),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )
