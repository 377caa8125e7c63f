"""The families that the tuned decoder runs. Each is a module whose `spec` takes a config."""

from importlib import import_module
from typing import Any

from tokenloom_worker.checkpoint.quant import quantised, scaled
from tokenloom_worker.models.families.parts import vision
from tokenloom_worker.models.spec import DecoderSpec, UnsupportedError

# From config.json's model_type to a module of this package.
FAMILIES = {
    "gemma2": "gemma.gemma2",
    "gemma3_text": "gemma.gemma3",
    "gemma4_text": "gemma.gemma4",
    "gemma4_unified_text": "gemma.gemma4",
    "glm4_moe": "glm4_moe",
    "glm4v_moe_text": "glm4_moe",
    "gpt_oss": "gpt_oss",
    "granite": "granite",
    "llama": "llama",
    "ministral": "mistral.ministral",
    "ministral3": "mistral.ministral3",
    "mistral": "mistral.mistral",
    "mixtral": "mistral.mixtral",
    "olmo2": "olmo",
    "olmo3": "olmo",
    "phi3": "phi3",
    "phi4_multimodal": "phi3",
    "qwen2": "qwen.qwen2",
    "qwen2_5_vl_text": "qwen.qwen2",
    "qwen2_vl_text": "qwen.qwen2",
    "qwen3": "qwen.qwen3",
    "qwen3_5_moe_text": "qwen.qwen3_5",
    "qwen3_5_text": "qwen.qwen3_5",
    "qwen3_moe": "qwen.qwen3_moe",
    "qwen3_next": "qwen.qwen3_next",
    "qwen3_vl_moe_text": "qwen.qwen3_moe",
    "qwen3_vl_text": "qwen.qwen3",
    "qwen4_exp_text": "qwen.qwen4",
    "qwen4_moe_text": "qwen.qwen4",
    "qwen4_text": "qwen.qwen4",
    "smollm3": "smollm3",
}
# Models that also see or hear. Their `text_config` is one of the above.
MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "glm4v_moe",
    "idefics3",
    "llava",
    "mistral3",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen4",
    "qwen4_exp",
    "qwen4_moe",
    "smolvlm",
)


def decoder_spec(config: Any) -> DecoderSpec:
    """Takes a transformers config. Raises UnsupportedError if the decoder cannot run it."""
    if config.model_type not in (*FAMILIES, *MULTIMODAL):
        raise UnsupportedError(f"the {config.model_type} architecture")
    if hasattr(config, "auto_map"):
        raise UnsupportedError("the checkpoint's own code")
    if quantised.method_of(config) not in (None, *scaled.METHODS) and not quantised.packing_of(
        config
    ):
        raise UnsupportedError("quantised weights")
    if config.model_type in MULTIMODAL:
        return vision.text_half(config, decoder_spec(config.text_config))
    spec: DecoderSpec = import_module(f"{__name__}.{FAMILIES[config.model_type]}").spec(config)
    return spec
