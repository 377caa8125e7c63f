"""transformers' `rope_parameters`, from a file's metadata and its tensors of RoPE factors."""

import math

import torch

from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.gguf.architectures.header import CONVERT_AGAIN, Config, Header

_LLAMA3_ORIGINAL, _LLAMA3_LOW, _LLAMA3_HIGH = 8192, 1.0, 4.0  # of Llama 3.1 to 3.3


def rope_parameters(header: Header) -> Config:
    head_dim = header.head_dim()
    rotated = header.count("rope.dimension_count", head_dim, most=head_dim)
    theta = header.number("rope.freq_base", 10000.0)
    rope = plain(theta)
    if rotated != head_dim:
        rope["partial_rotary_factor"] = fraction(rotated, head_dim)
    if long := factors(header, "rope_factors_long.weight", rotated):
        short = factors(header, "rope_factors_short.weight", rotated) or [1.0] * len(long)
        scale = header.number("rope.scaling.attn_factor", 1.0)
        return rope | _longrope(header, short, long, _original_context(header), scale)
    if divisors := factors(header, "rope_freqs.weight", rotated):
        return rope | _divided(header, divisors, theta)
    return rope | _scaling(header)


def plain(theta: float) -> Config:
    return {"rope_type": "default", "rope_theta": theta}


def fraction(part: int, whole: int) -> float:
    """transformers multiplies the result by `whole` and rounds down, which must give `part`."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, 1)


def factors(header: Header, name: str, rotated: int) -> list[float] | None:
    """What each frequency is divided by, if the file has that tensor."""
    if name not in header.file.tensors:
        return None
    if header.file.tensors[name].shape == (rotated // 2,):
        values: list[float] = header.file.read(name).tolist()
        if all(0 < value < math.inf for value in values):
            return values
    message = f"{name} in the GGUF file must hold {rotated // 2} positive numbers"
    raise Fault("weights", message, CONVERT_AGAIN)


def _scaling(header: Header) -> Config:
    kind = header.get("rope.scaling.type", "linear")
    factor = header.number("rope.scaling.factor", 0) or header.number("rope.scale_linear", 0)
    if kind not in ("none", "linear", "yarn"):
        raise header.bad("rope.scaling.type", "none, linear or yarn, as no RoPE factors are stored")
    if kind == "none" or not factor or (kind, factor) == ("linear", 1):
        return {}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    yarn = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": _original_context(header),
        "beta_fast": header.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": header.number("rope.scaling.yarn_beta_slow", 1.0),
    }
    if all_dims := header.number("rope.scaling.yarn_log_multiplier", 0):
        yarn |= {"mscale": 1.0, "mscale_all_dim": all_dims}
    # yarn_attn_factor is left unread, as llama.cpp leaves it for these architectures: the converter
    # fills it from either of two keys, and only one of those means transformers' attention_factor.
    if scale := header.number("rope.scaling.attn_factor", 0):
        yarn["attention_factor"] = scale
    return yarn


def _divided(header: Header, divisors: list[float], theta: float) -> Config:
    """The file keeps the result of Llama 3's scaling, and not its parameters."""
    factor, pairs = max(divisors), len(divisors)
    turns = _LLAMA3_ORIGINAL / (2 * math.pi * theta ** (torch.arange(pairs).double() / pairs))
    kept = ((turns - _LLAMA3_LOW) / (_LLAMA3_HIGH - _LLAMA3_LOW)).clamp(0, 1)
    if torch.allclose(1 / (kept + (1 - kept) / factor), torch.tensor(divisors).double(), rtol=1e-4):
        return {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": _LLAMA3_LOW,
            "high_freq_factor": _LLAMA3_HIGH,
            "original_max_position_embeddings": _LLAMA3_ORIGINAL,
        }
    # LongRoPE takes any divisors. With equal short and long factors, it ignores the length.
    return _longrope(header, divisors, divisors, header.count("context_length"), 1.0)


def _longrope(
    header: Header, short: list[float], long: list[float], original: int, scale: float
) -> Config:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "factor": header.count("context_length") / original,
        "attention_factor": scale,
    }


def _original_context(header: Header) -> int:
    return header.count("rope.scaling.original_context_length", header.count("context_length"))
