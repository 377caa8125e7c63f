"""The two functions that an encoder applies to every score and every inner activation."""

from tokenloom_worker.kernels.cpu.jit import kernel
from tokenloom_worker.kernels.cpu.vector import Vector, fma, if_less, low_bits_as_exponent, splat

# Minimax fits, highest power first: 2 ** r for |r| <= 1/2, and log2(Phi(-a)) for a in [0, 6].
_POWER = (0.0013276492, 0.00967554913, 0.0555071329, 0.240221196, 0.693146967, 1.00000007)
_LOG_TAIL = (
    *(2.7663326e-05, -0.00072048824, 0.007916315, -0.0531510638),
    *(-0.458969862, -1.15113669, -0.999999351),
)


@kernel
def gelu(x: Vector) -> Vector:
    """x * Phi(x) = max(x, 0) - |x| * Phi(-|x|), to within about 2e-7."""
    positive = if_less(x, splat(0.0), splat(0.0), x)
    size = fma(positive, splat(2.0), splat(-0.0) - x)
    size = if_less(splat(6.0), size, splat(6.0), size)
    return fma(splat(-0.0) - size, exp2(_polynomial(_LOG_TAIL, size)), positive)


@kernel
def exp2(x: Vector) -> Vector:
    """2 ** x to about two ulps, for |x| < 126. Without checks, it is quicker than vector.exp."""
    # x = n + r. Adding 1.5 * 2 ** 23 rounds to an integer, and leaves n + 127 in the low bits.
    rounder = splat(12582912.0 + 127.0)
    biased = x + rounder
    return _polynomial(_POWER, x - (biased - rounder)) * low_bits_as_exponent(biased)


@kernel
def _polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    total = splat(coefficients[0])
    for index in range(1, len(coefficients)):
        total = fma(total, x, splat(coefficients[index]))
    return total
