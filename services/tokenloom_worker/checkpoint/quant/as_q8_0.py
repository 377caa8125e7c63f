"""GGUF's types whose blocks, like Q8_0's, are a float16 scale and 32 integers that fit a byte.

Rewritten as Q8_0 they lose nothing, and take about half as much memory as in bfloat16.
"""

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _nibbles(packed: Bytes) -> Bytes:
    return np.concatenate([packed & 15, packed >> 4], axis=1)


def _q5_0(codes: Bytes) -> Bytes:
    """A word of fifth bits, then the nibbles. The subtraction wraps round to a signed byte."""
    values = np.unpackbits(codes[:, :4], axis=1, bitorder="little")
    values <<= 4
    values |= _nibbles(codes[:, 4:])
    values -= np.uint8(16)
    return values


def _iq4_nl(codes: Bytes) -> Bytes:
    return np.array(_IQ4_LEVELS, np.int8).view(np.uint8)[_nibbles(codes)]


_TYPES = {"Q5_0": (22, _q5_0), "IQ4_NL": (18, _iq4_nl)}  # a block's bytes, and its integers
FIT_Q8_0 = frozenset(_TYPES)


def as_q8_0(rows: torch.Tensor, type_name: str) -> torch.Tensor:
    """The input and the result are uint8, [..., a row's bytes]."""
    block_bytes, integers = _TYPES[type_name]
    blocks = rows.numpy().reshape(-1, block_bytes)
    wide = np.concatenate([blocks[:, :2], integers(blocks[:, 2:])], axis=1)
    return torch.from_numpy(wide).view(*rows.shape[:-1], -1)
