"""RMS normalisation."""

import numpy as np

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.vector import LANES, Pointer, fma, load, splat, store, sum_lanes


@kernel
def rms_norm(x: Pointer, weight: Pointer, width: int, epsilon: float, out: Pointer) -> None:
    """Normalises one row or one head. `out` may be `x`."""
    whole = width - width % LANES
    squares = splat(0.0)
    for index in range(0, whole, LANES):
        squares = fma(load(x, index), load(x, index), squares)
    total = sum_lanes(squares)
    for index in range(whole, width):
        total += x[index] * x[index]
    scale = np.float32(1.0 / np.sqrt(total / width + epsilon))
    for index in range(0, whole, LANES):
        store(out, index, load(x, index) * splat(scale) * load(weight, index))
    for index in range(whole, width):
        out[index] = x[index] * scale * weight[index]
