"""Rounds weights to 8 or 4 bits, with a scale for each block of a row.

Every operation is correctly rounded, so that all processors get the same weights.
"""

import torch

BLOCK = 64
INT4_BLOCK = 32


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., depth] becomes [..., blocks, BLOCK], padded with zeros, and scales [..., blocks]."""
    values = _in_blocks(weight, BLOCK)
    scales = values.abs().amax(dim=-1).clamp_min(1e-30) / values.new_tensor([127.0])
    return (values / scales[..., None]).round().to(torch.int8), scales


def quantize_int4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes [..., blocks, INT4_BLOCK], scales and zero points: a weight is (code - zero) * scale.

    A scale keeps four bits of its mantissa, so that it shares 16 bits with the zero point.
    """
    values = _in_blocks(weight, INT4_BLOCK)
    low, high = values.amin(dim=-1).clamp_max(0), values.amax(dim=-1).clamp_min(0)
    exact = (high - low).clamp_min(1e-30) / values.new_tensor([15.0])
    scales = (exact.view(torch.int32) + (1 << 18) >> 19 << 19).view(torch.float32)
    zeros = (7.5 - (high + low) / (2 * scales)).round().clamp(0, 15)
    codes = (values / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
    return codes.to(torch.uint8), scales, zeros


def _in_blocks(weight: torch.Tensor, size: int) -> torch.Tensor:
    padded = torch.nn.functional.pad(weight.float(), (0, -weight.shape[-1] % size))
    return torch.unflatten(padded, -1, (-1, size))
