"""What adapter_config.json means for a plain LoRA, as peft reads it."""

import math
import re
from collections.abc import Mapping
from typing import Any

# Keys that are honoured, or that matter only in training. Any other must be unset: each release
# of peft adds variants, and an unknown one must not pass for a plain LoRA.
_UNDERSTOOD = frozenset(
    """
    alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_dropout megatron_core peft_type peft_version
    qalora_group_size r rank_pattern revision runtime_config target_modules task_type use_rslora
    """.split()  # noqa: SIM905
)
_IN_WORDS = {
    "modules_to_save": "it replaces whole modules",
    "trainable_token_indices": "it trains tokens' embeddings",
    "use_dora": "it is a DoRA",
}
# The others, such as PiSSA's, change the base's weights too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


class LoraConfig:
    """A module's name is as it was in the model that the adapter was trained on."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._stored = stored

    def why_not_plain(self) -> str:
        stored = self._stored
        if (kind := stored.get("peft_type")) != "LORA":
            return f"its peft_type is {kind}, not LORA"
        if (task := stored.get("task_type")) not in (None, "CAUSAL_LM"):
            return f"it was trained for {task}"
        if stored.get("bias") not in (None, "none"):
            return "it trains biases"
        if (start := stored.get("init_lora_weights")) not in _PLAIN_STARTS:
            return f"its init_lora_weights, {start}, changes the base's weights"
        for key, value in stored.items():
            if value and key not in _UNDERSTOOD:
                return f"{_IN_WORDS[key]} ({key})" if key in _IN_WORDS else f"it sets {key}"
        return ""

    def rank(self, module: str) -> int:
        return int(self._by_pattern("rank_pattern", module, self._stored.get("r", 8)))

    def scale(self, module: str) -> float:
        alpha = self._by_pattern("alpha_pattern", module, self._stored.get("lora_alpha", 8))
        rank = self.rank(module)
        return float(alpha / (math.sqrt(rank) if self._stored.get("use_rslora") else rank))

    def targets(self, module: str) -> bool | None:
        """None if the config leaves the choice to peft."""
        wanted = self._stored.get("target_modules")
        if not wanted or wanted == "all-linear":
            return None
        if _matches(self._stored.get("exclude_modules"), module) or not _matches(wanted, module):
            return False
        layers = self._stored.get("layers_to_transform")
        if isinstance(wanted, str) or module in wanted or layers in (None, []):
            return True
        index = re.search(r"\.(\d+)\.", module)
        return bool(index and int(index[1]) in (layers if isinstance(layers, list) else [layers]))

    def _by_pattern(self, key: str, module: str, default: Any) -> Any:
        patterns = (self._stored.get(key) or {}).items()
        return next((v for p, v in patterns if re.fullmatch(rf"(.*\.)?({p})", module)), default)


def _matches(wanted: str | list[str] | None, module: str) -> bool:
    """A string is a regular expression, and a list holds the ends of names."""
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, module))
    return f".{module}".endswith(tuple(f".{end}" for end in wanted or ()))
