"""Merges a PEFT adapter into its base model."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from tokenloom_service.findings import CHECKPOINT, SETUP, Fault, Finding
from tokenloom_worker.checkpoint.faults import blaming, read_json
from tokenloom_worker.checkpoint.files import WeightFiles

_WRONG_BASE = "Name the model that it was trained on with --base-model."
_SECOND_NAMES = r"\.(modules_to_save|original_module)\.weight$|head\.token_adapter\."


def apply_adapter(model: Any, folder: Path, files: WeightFiles) -> tuple[Any, list[Finding]]:
    import peft  # here, because the import takes seconds

    with blaming("adapter", f"the adapter in {folder}", _WRONG_BASE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tied layers and missing keys, both handled here
        config = peft.PeftConfig.from_peft_type(**read_json(folder / "adapter_config.json"))
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            message = f"this {config.peft_type.value} adapter cannot be merged into the weights"
            raise Fault("adapter", message, "Serve a LoRA or another kind that can.", SETUP)
        if not files.tensors:
            message = f"{files.paths[0]} holds no tensors"
            raise Fault("adapter", message, "Take it from one of the trainer's checkpoints.")
        if model.can_generate() and config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            message = f"the adapter was trained for {config.task_type}, not to write text"
            raise Fault("adapter", message, "Serve an adapter for CAUSAL_LM.", SETUP)
        config.inference_mode = True
        _prepare_vocabulary(model, config, files)
        wrapped = peft.get_peft_model(model, config)
        report = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
        if ranges := getattr(config, "layer_replication", None):
            _finish_replicating(model, ranges)
        # Merging into quantised weights would round the adapter away.
        quantised = getattr(model, "is_quantized", False)
        merged = wrapped.get_base_model() if quantised else wrapped.merge_and_unload()
    # With added tokens, peft stores some tensors under further names.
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
    tied = head is not None and head.weight is table.weight
    in_table, in_head = (_stored_for(module, model, files) for module in (table, head))
    whole = [n for n in (*in_table, *in_head) if n.endswith(".weight") and "lora_" not in n]
    tokens = getattr(config, "trainable_token_indices", None) or []
    tokens = [t for ids in tokens.values() for t in ids] if isinstance(tokens, dict) else tokens
    before = len(table.weight)
    rows = (
        max(len(files.tensors[n]) for n in whole)
        if whole
        else max(before, 1 + max(tokens, default=0))
    )
    table = model.resize_token_embeddings(rows, mean_resizing=False)
    head = model.get_output_embeddings()
    for module in filter(None, (table, head)):
        module.weight[before:] = 0  # not random, or replicas would differ
    if rows > before and whole and not set(whole) & set(in_table):
        if not tied:
            message = f"the adapter adds {rows - before} tokens, but holds no embeddings for them"
            raise Fault("adapter", message, "Train it with embed_tokens in modules_to_save.")
        with files.state_dict(table.weight.dtype) as state:  # in training, the two were one tensor
            table.weight.copy_(state[min(whole, key=lambda n: "modules_to_save" in n)][...])
    trained_apart = any("lora_" in n for n in (*in_table, *in_head)) or (
        whole and config.modules_to_save
    )
    if tied and trained_apart and not (tokens or getattr(config, "ensure_weight_tying", False)):
        head.weight = torch.nn.Parameter(table.weight.clone())  # or one merge would change both
        model.config.tie_word_embeddings = False


def _stored_for(wanted: Any, model: Any, files: WeightFiles) -> list[str]:
    paths = [f".{name}." for name, module in model.named_modules() if module is wanted]
    return [name for name in files.tensors if any(path in name for path in paths)]


def _finish_replicating(model: Any, ranges: list[tuple[int, int]]) -> None:
    """peft lets a copied layer share its source's weights, and does not list the copy's type."""
    for key in ("layer_types", "no_rope_layers"):
        if kinds := getattr(model.config, key, None):
            setattr(model.config, key, [kind for start, end in ranges for kind in kinds[start:end]])
    for module in model.modules():
        if base := getattr(module, "base_layer", None):
            base.weight = torch.nn.Parameter(base.weight.clone(), requires_grad=False)
