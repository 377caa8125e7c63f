"""Reads how a sentence-transformers checkpoint turns tokens' states into one vector."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.config import is_classifier, modules_in, trained_positions
from tokenloom_worker.checkpoint.faults import blaming, read_json
from tokenloom_worker.checkpoint.files import WeightFiles
from tokenloom_worker.loading.checkpoint import Checkpoint
from tokenloom_worker.models.hf.encoders.classifier import Classifier
from tokenloom_worker.models.hf.encoders.encoder import POOLINGS, Encoder, normalize
from tokenloom_worker.text.prompts import Prompts
from tokenloom_worker.text.scoring.token_pairs import TokenPairs

# Older checkpoints have a flag for each pooling. Their results are joined in this order.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = ("GELU", "Identity", "ReLU", "SiLU", "Sigmoid", "Tanh")
_NO_LIMIT = 10**9  # tokenizers that have none store a huge number


def longest_input(checkpoint: Checkpoint) -> int | None:
    folder = checkpoint.source.first_with("modules.json")
    declared = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    limits = (
        declared or checkpoint.text.pretrained.model_max_length,
        trained_positions(checkpoint.config),
    )
    return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)


def encoder_of(checkpoint: Checkpoint) -> Encoder:
    folder = checkpoint.source.first_with("modules.json")
    if is_classifier(checkpoint.config):
        checkpoint.config.use_cache = False
        return Classifier(checkpoint.model)
    if not (steps := modules_in(folder)):
        return Encoder(checkpoint.model)
    with blaming("pooling", folder / "modules.json", we_parse=True):
        if [kind for kind, _ in steps[:2]] != ["Transformer", "Pooling"]:
            raise _unsupported(f"the modules {', '.join(kind for kind, _ in steps)}")
        if not (pooling := read_json(steps[1][1] / "config.json")):
            raise FileNotFoundError(steps[1][1] / "config.json")
        general = read_json(folder / "config_sentence_transformers.json")
        return Encoder(
            checkpoint.model,
            poolings=_poolings(pooling),
            after_pooling=[_after_pooling(kind, path) for kind, path in steps[2:]],
            lower_case=bool(read_json(folder / "sentence_bert_config.json").get("do_lower_case")),
            dimensions=general.get("truncate_dim"),
        )


def prompts_of(checkpoint: Checkpoint) -> Prompts:
    folder = checkpoint.source.first_with("modules.json")
    if not (pooling := dict(modules_in(folder)).get("Pooling")):
        return Prompts()
    general = read_json(path := folder / "config_sentence_transformers.json")
    with blaming("pooling", path, we_parse=True):
        are_pooled = read_json(pooling / "config.json").get("include_prompt", True)
        by_name = dict(general.get("prompts") or {})
        return Prompts(by_name, general.get("default_prompt_name"), are_pooled)


def with_token_types(encoder: Encoder, pairs: TokenPairs) -> Encoder:
    takes_types = "token_type_ids" in inspect.signature(encoder.module.forward).parameters
    uses_types = takes_types and pairs.has_types
    return replace(encoder, token_types=pairs.token_types) if uses_types else encoder


def _poolings(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [n for n, flag in _FLAGS.items() if config.get(flag)]
    names = [named] if isinstance(named, str) else named or ["mean"]
    if unknown := [name for name in names if name not in POOLINGS]:
        raise _unsupported(f"{unknown[0]} pooling")
    return names


def _after_pooling(kind: str, folder: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    config = read_json(folder / "config.json")
    names = {config.get(f"module_{end}_name") for end in ("input", "output")}
    known = kind in ("Dense", "LayerNorm", "Normalize")
    if not known or names - {None, "sentence_embedding", "scores"}:
        raise _unsupported(f"its {kind} module")
    if kind == "Normalize":
        return normalize
    if kind == "LayerNorm":
        return _loaded(torch.nn.LayerNorm(config["dimension"]), folder, "norm.")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise _unsupported(f"a Dense module with a residual or with {activation}")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
    return torch.nn.Sequential(_loaded(linear, folder, "linear."), getattr(torch.nn, activation)())


def _loaded(module: torch.nn.Module, folder: Path, prefix: str) -> torch.nn.Module:
    with WeightFiles(folder).state_dict(torch.float32) as state:
        module.load_state_dict({n.removeprefix(prefix): t[...] for n, t in state.items()})
    return module


def _unsupported(what: str) -> Fault:
    remedy = "Serve a model with Transformer, Pooling, Dense, LayerNorm and Normalize modules only."
    return Fault("pooling", f"the checkpoint needs {what}, which is not supported", remedy, SETUP)
