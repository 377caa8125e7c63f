"""SmolLM3: Llama with no RoPE in some layers."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import DecoderSpec


def spec(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    parts = Parts(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)
    has_rope = config.no_rope_layers  # despite its name, 1 stands for a layer that has RoPE
    return parts.decoder(
        lambda index: parts.attention(
            index, window=parts.window(index), rope=parts.rope if has_rope[index] else None
        )
    )
