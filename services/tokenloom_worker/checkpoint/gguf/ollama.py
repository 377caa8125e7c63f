"""Ollama's converter names some keys in its own way, and leaves others to Ollama's engine."""

from typing import Any

# From Ollama's keys to llama.cpp's, without the architecture's prefix.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_GEMMA3 = {
    "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
    "gemma3.rope.freq_base": 1e6,
    "tokenizer.ggml.add_space_prefix": False,
}
_GEMMA3_WITH_VISION = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}


def in_llama_cpps_terms(stored: dict[str, Any]) -> dict[str, Any]:
    """The metadata of a file from llama.cpp's converter comes back unchanged."""
    name = stored.get("general.architecture")
    renamed = {
        f"{name}.{new}": stored[f"{name}.{old}"]
        for old, new in _KEYS.items()
        if f"{name}.{old}" in stored
    }
    metadata = renamed | stored
    if metadata.get(key := f"{name}.rope.scaling.type") in ("", "default"):
        metadata[key] = "none"
    if name == "gemma3":
        metadata = _GEMMA3 | metadata
        if "gemma3.vision.block_count" in stored:
            metadata = _GEMMA3_WITH_VISION | metadata
        if "gemma3.rope.global.freq_base" in stored:  # such a file has Gemma 2's cap, by mistake
            metadata.pop("gemma3.final_logit_softcapping", None)
    if name == "gemma4" and "tokenizer.ggml.merges" in stored:
        metadata["tokenizer.ggml.model"] = "gemma4"
    return metadata
