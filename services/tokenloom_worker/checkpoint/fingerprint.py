"""Identifies a model by its content, so that replicas are known whatever their names or paths."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# The settings that change a logit and that no weight's shape reveals. The whole config would not
# do: it differs between transformers releases, and a rolling upgrade must break no stream.
_CONFIG_KEYS = (
    "model_type",
    "num_attention_heads",
    "rms_norm_eps",
    "rope_parameters",
    "sliding_window",
    "layer_types",
)


def fingerprint(model: Any, tokenizer: Any, end_ids: list[int], threads: int) -> str:
    weights = dict(sorted(model.state_dict().items()))
    with ThreadPoolExecutor(threads) as pool:
        digests = dict(zip(weights, pool.map(_digest, weights.values()), strict=True))
    config = {key: getattr(model.config, key, None) for key in _CONFIG_KEYS}
    parts = [digests, config, tokenizer.get_vocab(), tokenizer.chat_template, end_ids]
    return short_digest(json.dumps(parts, sort_keys=True))


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()
