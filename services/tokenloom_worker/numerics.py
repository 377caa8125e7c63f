"""Names the arithmetic that turns a model and a seed into tokens.

Replicas with the same `numerics_id` promise each other the same tokens. Raise VERSION for any
change to the decoder, the kernels or the sampler that can alter a bit. tests/worker/numerics holds
each version's recorded outputs, and fails if the bits change while VERSION does not.
"""

VERSION = 1

# Workers that predate versions have version 1's bits, and name the CPU's kernels by this hash.
# Version 1 keeps their spelling, so that a stream which moves between the two is still exact.
_UNVERSIONED_CPU = "cpu 222a367ef83e56ba"


def name(kernels: str, *details: object) -> str:
    """`kernels` is "cpu", "cuda", or an outside library and its version."""
    first = f"{kernels} version {VERSION}"
    if VERSION == 1:
        first = _UNVERSIONED_CPU if kernels == "cpu" else kernels
    return " ".join([first, *map(str, details)])


def dtype_name(dtype: object) -> str:
    """A torch dtype, as --dtype spells it."""
    return str(dtype).removeprefix("torch.")
