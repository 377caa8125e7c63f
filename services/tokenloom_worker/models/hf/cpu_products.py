"""Faster matrix products for transformers' models on a CPU."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

from tokenloom_worker.kernels.cpu import unpacked

# With fewer rows, torch's own kernel is faster. It gains nothing from a larger batch.
_MIN_ROWS = 4
_USUAL_ROWS = 32


@cache
def lacks_matmul_for(dtype: torch.dtype) -> bool:
    """Whether `dtype` has 16 bits, and this processor cannot multiply it natively."""
    native = torch.backends.mkldnn.is_available() and {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }.get(dtype)
    return dtype.itemsize == 2 and not native


def pack_weights(model: Any, still_works: Callable[[], bool]) -> None:
    """Packs the weights for oneDNN once. torch repacks them in every product, however small."""
    if lacks_matmul_for(model.dtype) or not torch.backends.mkldnn.is_available():
        return
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    # A tied head is left alone, since packing would copy it.
    linears = [m for m in _plain_linears(model) if uses[id(m.weight)] == 1]
    with suppress(RuntimeError):  # the model reads a weight itself
        for module in linears:
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, _USUAL_ROWS)
            module.weight = torch.nn.Parameter(packed, requires_grad=False)
            module.forward = partial(_packed_linear, module)  # type: ignore[method-assign]
        if still_works():
            return
    for module in linears:
        module.weight = torch.nn.Parameter(module.weight.to_dense(), requires_grad=False)
        vars(module).pop("forward", None)


def speed_up_16_bit_products(model: Any) -> None:
    """For processors that have no 16-bit matrix instructions."""
    for module in _plain_linears(model) if lacks_matmul_for(model.dtype) else ():
        if unpacked.can_multiply(module.weight):
            unpacked.compiled(model.dtype)  # now, or the first prompt would wait for it
            module.forward = partial(_widened_linear, module)  # type: ignore[method-assign]


def _plain_linears(model: Any) -> list[torch.nn.Linear]:
    """Quantisers replace a module's class, its `forward`, or the class or dtype of its weight."""
    dtype = model.dtype
    return [
        module
        for module in model.modules()
        if type(module) is torch.nn.Linear
        and "forward" not in vars(module)
        and type(module.weight) is torch.nn.Parameter
        and module.weight.dtype == dtype
    ]


def _packed_linear(module: torch.nn.Linear, x: torch.Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, module.weight, module.bias, "none", [], "")


def _widened_linear(module: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    weight, bias = module.weight, module.bias
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) < _MIN_ROWS or x.dtype != weight.dtype or not weight.is_contiguous():
        return functional.linear(x, weight, bias)
    sums = unpacked.multiply(rows.contiguous(), weight)
    if bias is not None:
        sums += bias
    return sums.to(x.dtype).view(*x.shape[:-1], -1)
