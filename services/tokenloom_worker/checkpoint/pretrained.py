"""Reads the weights into a transformers model."""

import os
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenloom_service.findings import Finding
from tokenloom_worker.checkpoint import mismatches
from tokenloom_worker.checkpoint.faults import blaming, read_json
from tokenloom_worker.checkpoint.files import WeightFiles
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.tensors import FileTensors, unread_state_dict


def read_model(
    auto: Any,
    folder: Path,
    config: Any,
    files: WeightFiles,
    dtype: torch.dtype | None,
    trust: bool,
    device: torch.device,
) -> tuple[Any, list[Finding]]:
    """`dtype` is None only for a quantised checkpoint, which then keeps its stored dtypes."""
    options = {
        "config": config,
        "dtype": dtype or "auto",
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # reported below, by name
        # We read generation_config.json ourselves: transformers refuses values that are fine for
        # serving.
        "generation_config": transformers.GenerationConfig(),
    }
    if quantised.method_of(config):  # quantised loaders pack weights for one device
        options["device_map"] = {"": device}
    elif device.type != "cpu":
        # On a GPU, transformers would fetch kernels from the hub. Those may need Triton, whose
        # failure may be why this backend was chosen.
        options |= {"device_map": {"": device}, "use_kernels": False}
    # Memory that transformers' loader threads free is not reused here, which doubles the peak.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    # config.json comes first: T5's config class always says True, and saves the real value as
    # scale_decoder_outputs.
    default = getattr(config, "tie_word_embeddings", False)
    stored = read_json(folder / "config.json")
    tied = stored.get("tie_word_embeddings", default) and stored.get("scale_decoder_outputs", True)
    with (
        blaming("weights", f"the weights in {folder}", mismatches.SAVE_AGAIN),
        _raising_conversion_errors(),
    ):
        if dtype is None or quantised.method_of(config) or (trust and hasattr(config, "auto_map")):
            model, report = auto.from_pretrained(folder, trust_remote_code=trust, **options)
        else:
            model_class = _model_class(auto, config)
            if not isinstance(config, model_class.config_class):  # the text half of a vision model
                options["config"] = config.get_text_config()
            with _state_dict(files, dtype, device) as state:
                model, report = model_class.from_pretrained(None, state_dict=state, **options)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # older releases' default skips the cap
    model.requires_grad_(False).eval()
    # transformers only warns: it makes up what is missing, and drops what is left over.
    stacks = [f"{n}." for n, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)]
    kinds = ("missing_keys", "mismatched_keys", "unexpected_keys")
    findings = mismatches.of_tensors(stacks, *(report[kind] for kind in kinds))
    has_head = tied and isinstance(head := model.get_output_embeddings(), torch.nn.Linear)
    if has_head and not torch.equal(head.weight, model.get_input_embeddings().weight):
        findings.append(mismatches.TIE_CONFLICT)
    return model, findings


def _state_dict(
    files: WeightFiles, dtype: torch.dtype, device: torch.device
) -> AbstractContextManager[dict[str, Any]]:
    if device.type != "cpu" and files.paths[0].suffix == ".bin":  # or all would be read at once
        return nullcontext(unread_state_dict(FileTensors(files)))
    return files.state_dict(dtype)


@contextmanager
def _raising_conversion_errors() -> Iterator[None]:
    """Raises the real cause of a failure to convert a tensor, such as a lack of memory.

    transformers says only that a conversion failed. The cause is in the raising frame's report.
    """
    try:
        yield
    except RuntimeError as error:
        *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
        if not (lost := getattr(frame.f_locals.get("loading_info"), "conversion_errors", None)):
            raise
        name, trace = next(iter(lost.items()))
        raise RuntimeError(f"{name}: {' '.join(trace.splitlines()[-2:])}") from error


def _model_class(auto: Any, config: Any) -> Any:
    found = auto._model_mapping[type(config)]
    return found[0] if isinstance(found, tuple | list) else found
