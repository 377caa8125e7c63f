"""Makes whichever inputs are missing from their folder."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.inputs.shapes import SHAPES, save_shape
from benchmarks.section import Setup
from benchmarks.speed.adapters import ADAPTERS, CASES, TARGETS, folder_of
from harness.cluster import SMOLLM
from harness.models.adapters import random_lora

CHECKPOINTS = {"135M": SMOLLM, "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
QUANTISED = [("135M", "q8_0"), ("135M", "q4_0"), ("1.7B", "q4_k_m")]
OTHER_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
]


def prepare(setup: Setup) -> None:
    setup.inputs.mkdir(parents=True, exist_ok=True)
    for model in (SMOLLM, *OTHER_MODELS):
        _download(model)
    for shape in SHAPES:
        _make(setup.inputs / shape, partial(save_shape, shape))
    for case in CASES:
        _make(folder_of(setup, *case), partial(_save_adapters, *case))
    for model in (*SHAPES, *CHECKPOINTS):
        _make(setup.gguf(model, "f16"), partial(_convert, setup, model))
    for model, kind in QUANTISED:
        _make(setup.gguf(model, kind), partial(_quantise, setup, model, kind))


def _make(path: Path, write: Callable[[Path], None]) -> None:
    """Under another name first, so that an interrupted run leaves no half-written input."""
    if path.exists():
        return
    print(f"making {path}", flush=True)
    unfinished = path.with_name(f"{path.name}.part")
    shutil.rmtree(unfinished, ignore_errors=True)
    write(unfinished)
    unfinished.rename(path)


def _download(model: str) -> str:
    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def _convert(setup: Setup, model: str, target: Path) -> None:
    source = setup.inputs / model if model in SHAPES else _download(CHECKPOINTS[model])
    converter = setup.llama_cpp / "convert_hf_to_gguf.py"
    flags = ["--no-mtp"] if model == "hybrid" else []  # it has no layer for multi-token prediction
    _run(sys.executable, converter, source, "--outtype", "f16", "--outfile", target, *flags)


def _quantise(setup: Setup, model: str, kind: str, target: Path) -> None:
    _run(setup.program("llama-quantize"), setup.gguf(model, "f16"), target, kind)


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")


def _save_adapters(targets: str, dtype: str, folder: Path) -> None:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(SMOLLM)
        shapes = transformers.AutoModelForCausalLM.from_config(config)
    options = {"target_modules": TARGETS[targets], "r": 16, "lora_alpha": 32, "spread": 0.01}
    for seed in range(ADAPTERS):
        random_lora(folder / str(seed), shapes, seed, getattr(torch, dtype), **options)
