"""Llama, and the many models that are saved as one."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import DecoderSpec


def spec(config: Any) -> DecoderSpec:
    bias = config.attention_bias
    return Parts(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias).decoder()
