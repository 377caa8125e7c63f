"""Findings about a checkpoint's tensors, whichever backend reads them."""

import re
from collections.abc import Collection, Iterable, Sequence

import torch

from tokenloom_service.findings import CHECKPOINT, SETUP, Finding

SAVE_AGAIN = "Save or merge the model again, or copy the config.json that belongs to it."
TIE_CONFLICT = Finding(
    "weights",
    "config.json ties the output head to the embeddings, but a different head is stored: "
    "that one is used, and other servers may use the embeddings in its place",
    'Set "tie_word_embeddings": false in config.json.',
)


def of_tensors(
    stacks: Iterable[str],
    missing: Collection[str],
    misshapen: Collection[tuple[str, Sequence[int], Sequence[int]]],
    left_over: Collection[str],
) -> list[Finding]:
    """`stacks` are the prefixes of the layers' names. An unused tensor under one is a fault."""
    missing, stacks = [name for name in missing if not name.startswith("pooler.")], tuple(stacks)
    shapes = [f"{name} ({list(stored)}, not {list(wanted)})" for name, stored, wanted in misshapen]
    unused = [
        name
        for name in left_over
        if name.startswith(stacks)
        and not re.search(r"(inv_freq|_cached|masked_bias|att\w+\.bias)$", name)
    ]
    findings = [
        Finding("weights", f"{_tensors(names)} {problem}", SAVE_AGAIN, CHECKPOINT, sorted(names))
        for names, problem in (
            (missing, "no stored weights (missing)"),
            (shapes, "the wrong shape for config.json"),
            (unused, "no place in the model that config.json describes (unused)"),
        )
        if names
    ]
    if missing and (strays := sorted(set(left_over) - set(unused))):
        message = f"{_tensors(strays)} a name that the model does not use"
        remedy = "Rename them, if they are the missing ones."
        findings.append(Finding("weights", message, remedy, None, strays))
    return findings


def extremes(tensor: torch.Tensor) -> torch.Tensor:
    """The minimum and maximum. They are finite in a dtype only if all the values are."""
    if not (tensor.numel() and tensor.is_floating_point()) or tensor.element_size() == 1:
        return torch.zeros(2)
    return torch.stack(tensor.aminmax())  # needs no temporary of the tensor's size


def non_finite(names: Sequence[str], dtype: torch.dtype, stored: torch.dtype) -> list[Finding]:
    """For tensors that are not finite once they are loaded in `dtype`."""
    if not names:
        return []
    message = f"{_tensors(names)} NaN or infinite values"
    if dtype == torch.float16 != stored:
        remedy = "Leave --dtype out: float16 holds nothing above 65504."
        return [Finding("weights", f"in float16, {message}", remedy, SETUP, names)]
    remedy = "Go back to an earlier checkpoint, or repeat the merge in bfloat16 or float32."
    return [Finding("weights", message, remedy, CHECKPOINT, names)]


def _tensors(names: Collection[str]) -> str:
    return "1 tensor has" if len(names) == 1 else f"{len(names)} tensors have"
