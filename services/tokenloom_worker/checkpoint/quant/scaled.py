"""FP8 and MXFP4 tensors, each of which is stored with its scales."""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch

from tokenloom_worker.checkpoint.quant.encodings import Encoded, Encoding, in_halves, in_pairs

METHODS = ("fp8", "mxfp4")  # as config.json names them

_USUAL_BLOCK = 128
_FP8_SCALES = ("weight_scale_inv", "qscale_weight", "scale")
_ACTIVATION_SCALES = ("activation_scale", "qscale_act")  # unused: activations are not quantised
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


class Scaled(NamedTuple):
    values: str  # the stored tensors' names
    scales: str
    shape: tuple[int, ...]  # once it is widened
    unused: tuple[str, ...] = ()

    @property
    def encoding(self) -> Encoding | None:
        return Encoding.MXFP4 if self.values.endswith("_blocks") else None

    def encode(self, values: torch.Tensor, scales: torch.Tensor) -> Encoded:
        """Encodes one entry of an MXFP4 stack."""
        blocks = torch.cat([scales.view(torch.uint8)[..., None], in_halves(in_pairs(values))], -1)
        return Encoded(Encoding.MXFP4, blocks.flatten(1))

    def widen(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Takes the two tensors, or the same entry of each."""
        return (_from_mxfp4 if values.dtype == torch.uint8 else _from_fp8)(values, scales)


def find_scaled(tensors: Mapping[str, torch.Tensor]) -> dict[str, Scaled]:
    """The scaled tensors, by their names in a plain checkpoint. No values are read.

    A pair whose shapes do not fit each other is left out, and is then reported by name.
    """
    found = {}
    for name, values in tensors.items():
        if values.element_size() != 1 or values.dim() < 2:
            continue
        if name.endswith("_blocks"):  # [experts, outputs, blocks of inputs, 16 bytes]
            stem, shape = name.removesuffix("_blocks"), values.shape
            scales = tensors.get(f"{stem}_scales")
            if scales is not None and len(shape) == 4 and shape == (*scales.shape, 16):
                found[stem] = Scaled(name, f"{stem}_scales", (shape[0], 32 * shape[2], shape[1]))
            continue
        module = name.removesuffix("weight")
        spellings = [f"{name}_scale_inv", *(module + suffix for suffix in _FP8_SCALES)]
        if (scale := next((n for n in spellings if n in tensors), None)) is None:
            continue
        grid = _grid(values, tensors[scale])
        divides = all(map(_has_equal_blocks, values.shape[-2:], grid))
        if divides and tensors[scale].numel() == math.prod((*values.shape[:-2], *grid)):
            unused = (f"{name}_activation_scale", *(module + s for s in _ACTIVATION_SCALES))
            found[name] = Scaled(name, scale, tuple(values.shape), unused)
    return found


def _has_equal_blocks(size: int, blocks: int) -> bool:
    """960 rows in 8 blocks are seven of 128 and a short one, although 8 divides 960."""
    ragged = blocks > 1 and size % _USUAL_BLOCK and blocks == math.ceil(size / _USUAL_BLOCK)
    return blocks > 0 and size % blocks == 0 and not ragged


def _grid(values: torch.Tensor, scales: torch.Tensor) -> tuple[int, ...]:
    """The [rows, columns] of a matrix's blocks. Each has a scale, and there may be only one."""
    return (1, 1, *scales.shape[values.dim() - 2 :])[-2:]


def _from_fp8(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    *stack, rows, columns = values.shape
    down, across = _grid(values, scales)
    blocks = values.float().view(*stack, down, rows // down, across, columns // across)
    return blocks.mul_(_factors(scales).view(*stack, down, 1, across, 1)).view(values.shape)


def _from_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Exact in bfloat16. transformers' own function looks up and copies several times as much."""
    pairs = _pairs().index_select(0, blocks.flatten().int()).view(torch.bfloat16)
    values = pairs.view(*scales.shape, 32).mul_(_factors(scales).bfloat16()[..., None])
    return values.flatten(-2).mT


def _factors(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


@cache
def _pairs() -> torch.Tensor:
    """For each byte, its two bfloat16 values in one word. The low nibble's comes first."""
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.bfloat16)
    return torch.cartesian_prod(values, values).flip(1).view(torch.int32).flatten()
