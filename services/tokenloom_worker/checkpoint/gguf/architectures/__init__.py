"""The architectures that are read from GGUF: each one's config, and where its tensors are."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import replace

import gguf
import torch

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.gguf.architectures import (
    gemma,
    glm4_moe,
    gpt_oss,
    llama,
    olmo,
    phi3,
    qwen,
    qwen_hybrid,
)
from tokenloom_worker.checkpoint.gguf.architectures.header import (
    CONVERT_AGAIN,
    SERVE_THE_ORIGINAL,
    Config,
    Header,
    unsupported,
)
from tokenloom_worker.checkpoint.gguf.architectures.layers import KINDS, NAMES, STACKS, Layer
from tokenloom_worker.checkpoint.gguf.architectures.origin import Origin
from tokenloom_worker.checkpoint.gguf.file import GgufFile

# By general.architecture. A vision model's file holds its text half, which is a plain model.
ARCHITECTURES = {
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "glm4moe": glm4_moe.GLM4_MOE,
    "gpt-oss": gpt_oss.GPT_OSS,
    "granite": llama.GRANITE,
    "llama": llama.LLAMA,
    "mistral3": llama.LLAMA,
    "olmo2": olmo.OLMO,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen35": qwen_hybrid.QWEN3_5,
    "qwen35moe": qwen_hybrid.QWEN3_5_MOE,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3next": qwen_hybrid.QWEN3_NEXT,
    "qwen3vl": qwen.QWEN3,
    "qwen3vlmoe": qwen.QWEN3_MOE,
    "qwen4exp": qwen_hybrid.QWEN4,
    "smollm3": llama.SMOLLM3,
}
_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# Ollama keeps the encoders of images and sound, and a draft head, in the model's own file.
_BESIDE_THE_TEXT_MODEL = ("v.", "a.", "mm.", "mtp.")
_POOLINGS = (gguf.PoolingType.NONE, gguf.PoolingType.MEAN)  # any model here is pooled by the mean


def config_of(file: GgufFile) -> Config:
    """What config.json would hold."""
    header = _header_of(file)
    if not header.get("attention.causal", True):
        raise unsupported("bidirectional attention")
    if header.get("pooling_type", gguf.PoolingType.NONE) not in _POOLINGS:
        raise unsupported("an embedding or reranking model's pooling")
    return ARCHITECTURES[header.architecture].config(header)


def origins_of(file: GgufFile) -> dict[str, Origin]:
    """By transformers' names. An unknown tensor keeps its GGUF name, and is reported as unused."""
    header, config = _header_of(file), config_of(file)
    architecture = ARCHITECTURES[header.architecture]
    origins, layers = _renamed(header, {**NAMES, **architecture.names})
    for index, layer in layers.items():
        if index < header.layers:
            architecture.restore(layer, config)
        origins |= {f"model.layers.{index}.{name}": origin for name, origin in layer.items()}
    if architecture.norms_plus_one:
        for name, origin in origins.items():
            if name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight"):
                origins[name] = replace(origin, undo=_minus_one)
    return origins


def _header_of(file: GgufFile) -> Header:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise Fault("config", "the GGUF file names no architecture", CONVERT_AGAIN)
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        message = f"the architecture {reprlib.repr(name)} is not read from GGUF, only {known}"
        raise Fault("config", message, SERVE_THE_ORIGINAL, SETUP)
    return Header(file, name)


def _renamed(header: Header, names: Mapping[str, str]) -> tuple[Layer, dict[int, Layer]]:
    """The tensors outside the layers, and those of each layer."""
    outside: Layer = {}
    layers: dict[int, Layer] = {}
    for stored, tensor in header.file.tensors.items():
        group, own, shape = outside, stored, tensor.shape
        if stored in _IN_THE_CONFIG or stored.startswith(_BESIDE_THE_TEXT_MODEL):
            continue
        if match := re.fullmatch(r"blk\.([0-9]{1,9})\.(.+)", stored):
            if header.layers <= (index := int(match[1])) < header.blocks:
                continue
            group, own = layers.setdefault(index, {}), match[2]
        stem, _, kind = own.rpartition(".")
        name = names.get(own, f"{names[stem]}.{kind}" if stem in names and kind in KINDS else own)
        origin = Origin((stored,), shape)
        if name.partition(".")[0] in STACKS:
            if len(shape) < 2 or shape[0] != header.experts()[0]:
                raise header.bad("expert_count", f"the number of experts in {stored}")
            origin = Origin((stored,), shape[1:], entries=shape[0])
        group[stored if name in group else name] = origin
    return outside, layers


def _minus_one(weight: torch.Tensor) -> torch.Tensor:
    return weight - 1
