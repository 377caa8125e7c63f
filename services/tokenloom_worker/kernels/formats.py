"""The forms in which a device may keep a matrix. Each matrix has its own."""

from enum import Enum

import torch

from tokenloom_worker.checkpoint.quant.encodings import Encoding
from tokenloom_worker.kernels.quantize import BLOCK, INT4_BLOCK


def _stored(encoding: Encoding) -> tuple[str, float]:
    return encoding.label, encoding.block_bytes / encoding.block_weights


class WeightFormat(Enum):
    """A value is the format's name, and the bytes that it takes for each weight."""

    FLOAT32 = ("float32", 4.0)
    BFLOAT16 = ("bfloat16", 2.0)
    FLOAT16 = ("float16", 2.0)
    INT8 = ("int8", 1 + 4 / BLOCK)
    INT4 = ("int4", 1 / 2 + 2 / INT4_BLOCK)
    # These are not made from floats: a checkpoint has them.
    Q8_0 = _stored(Encoding.Q8_0)
    Q4_0 = _stored(Encoding.Q4_0)
    Q4_K = _stored(Encoding.Q4_K)
    Q5_K = _stored(Encoding.Q5_K)
    Q6_K = _stored(Encoding.Q6_K)
    MXFP4 = _stored(Encoding.MXFP4)
    W4_G32 = _stored(Encoding.W4_G32)
    W4_G128 = _stored(Encoding.W4_G128)

    def __init__(self, label: str, weight_bytes: float) -> None:
        self.label, self.weight_bytes = label, weight_bytes

    @classmethod
    def named(cls, label: str) -> "WeightFormat":
        return cls[label.upper()]

    @classmethod
    def of(cls, dtype: torch.dtype) -> "WeightFormat":
        return cls.named(str(dtype).removeprefix("torch."))
