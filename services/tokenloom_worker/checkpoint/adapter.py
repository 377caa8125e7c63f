"""Merges a PEFT adapter into its base model."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from tokenloom._findings import CHECKPOINT, SETUP, Fault, Finding
from tokenloom_worker.checkpoint.faults import blaming, read_json
from tokenloom_worker.checkpoint.files import WeightFiles

_WRONG_BASE = "Name the model that it was trained on with --base-model."
_SECOND_NAMES = r"\.(modules_to_save|original_module)\.weight$"


def apply_adapter(model: Any, folder: Path, files: WeightFiles) -> tuple[Any, list[Finding]]:
    import peft  # takes seconds

    with blaming("adapter", f"the adapter in {folder}", _WRONG_BASE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tied layers and missing keys, both handled here
        config = peft.PeftConfig.from_peft_type(**read_json(folder / "adapter_config.json"))
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            message = f"this {config.peft_type.value} adapter cannot be merged into the weights"
            raise Fault("adapter", message, "Serve a LoRA or another kind that can.", SETUP)
        config.inference_mode = True
        _prepare_vocabulary(model, config, files)
        wrapped = peft.get_peft_model(model, config)
        report = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
        # Merging into quantised weights would round the adapter away.
        quantised = getattr(model, "is_quantized", False)
        merged = wrapped.get_base_model() if quantised else wrapped.merge_and_unload()
    # With added tokens, peft stores a module that it saves whole under two more names.
    unused = [n for n in report.unexpected_keys if not re.search(_SECOND_NAMES, n)]
    findings = [
        Finding("adapter", message, _WRONG_BASE, CHECKPOINT, sorted(names))
        for message, names in (
            ("the adapter lacks weights that its config calls for", report.missing_keys),
            ("the base model has no place for some of the adapter", unused),
        )
        if names
    ]
    return merged.requires_grad_(False).eval(), findings


def _prepare_vocabulary(model: Any, config: Any, files: WeightFiles) -> None:
    """Makes room for tokens that were added in training, and unties what was trained apart."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    paths = [f".{name}." for name, module in model.named_modules() if module in (table, head)]
    stored = {name: t for name, t in files.tensors.items() if any(p in name for p in paths)}
    whole = (t for name, t in stored.items() if name.endswith(".weight") and "lora_" not in name)
    if rows := list(map(len, whole)):
        model.resize_token_embeddings(max(rows), mean_resizing=False)
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    # peft keeps these two kinds tied itself.
    kept_tied = any(
        getattr(config, key, None) for key in ("ensure_weight_tying", "trainable_token_indices")
    )
    if stored and head is not None and head.weight is table.weight and not kept_tied:
        trained_apart = any("lora_" in name for name in stored) or config.modules_to_save
        if trained_apart:  # or merging into one would change the other
            head.weight = torch.nn.Parameter(table.weight.clone())
            model.config.tie_word_embeddings = False
