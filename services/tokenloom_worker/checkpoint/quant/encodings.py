"""Quantised matrices that the CPU's kernels multiply as they are.

A row is a run of blocks, so rows are cut, joined and padded with zeros like those of any tensor.
The encodings that GGUF has are laid out as in its files.
"""

from enum import Enum
from typing import NamedTuple

import torch


class Encoding(Enum):
    """A value is the name, the weights in a block, and the block's bytes."""

    Q8_0 = ("Q8_0", 32, 34)
    Q4_0 = ("Q4_0", 32, 18)
    Q4_K = ("Q4_K", 256, 144)
    Q5_K = ("Q5_K", 256, 176)
    Q6_K = ("Q6_K", 256, 210)
    MXFP4 = ("MXFP4", 32, 17)
    # For AWQ and GPTQ: a float32 scale, a byte for the zero point, and codes laid out as Q4_0's.
    W4_G32 = ("W4_G32", 32, 21)
    W4_G128 = ("W4_G128", 128, 69)

    def __init__(self, label: str, block_weights: int, block_bytes: int) -> None:
        self.label, self.block_weights, self.block_bytes = label, block_weights, block_bytes


class Encoded(NamedTuple):
    encoding: Encoding
    blocks: torch.Tensor  # uint8, [outputs, a row's bytes]
    # Column i of the blocks belongs to input order[i]. Columns cannot move between blocks.
    order: torch.Tensor | None = None


def in_pairs(packed: torch.Tensor) -> torch.Tensor:
    """Each byte of the last axis gives its low nibble, and then its high one."""
    wide = packed.short()
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def in_halves(codes: torch.Tensor) -> torch.Tensor:
    """Packs a block as GGUF does: its first half in the low nibbles, its second in the high."""
    first, second = codes.chunk(2, dim=-1)
    return first | second << 4
