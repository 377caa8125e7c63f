"""Products with 16-bit matrices as torch lays them out, for models that run in transformers.

Here the activations are the panels. A strip of the matrix is widened while it is in the cache, and
takes the place of the rows. Both factors are widened alike, so bfloat16's order of lanes cancels.

They run on torch's own OpenMP threads, which spin between its operations and would starve others.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types

from tokenloom_worker.kernels.cpu.executor import fetch_and_add
from tokenloom_worker.kernels.cpu.formats import Tag, tag_of
from tokenloom_worker.kernels.cpu.jit import compiled_address, kernel
from tokenloom_worker.kernels.cpu.structs import Floats, Ints, type_of, words_of
from tokenloom_worker.kernels.cpu.tiles import multiply_add, store_widened, weights_at
from tokenloom_worker.kernels.cpu.vector import LANES, Pointer, advance, floats_at, splat, store
from tokenloom_worker.kernels.formats import WeightFormat

_FLOATS = tag_of(WeightFormat.FLOAT32)
_STRIP = 48  # outputs
_PIECE = 256  # of the depth: that much of a panel stays in the first cache
_STRIDE = _PIECE + LANES
_MOST_ROWS = 256  # at a time, so that their panels stay in a cache too
_SCRATCH_FLOATS = _STRIP * (_STRIDE + _MOST_ROWS)


class _Product(NamedTuple):
    tag: Tag
    x: int = 0  # the address of [rows, depth]
    weights: int = 0  # of [outputs, depth]
    rows: int = 0
    outputs: int = 0
    depth: int = 0
    panels: Floats = None  # [rows / LANES, depth, LANES]
    target: Floats = None  # [rows, outputs]
    scratch: Floats = None  # for each share
    shares: int = 0
    claimed: Ints = None  # [1]: how many shares threads have taken


def can_multiply(weight: torch.Tensor) -> bool:
    return bool(_in_parallel()) and weight.is_contiguous() and weight.shape[1] % LANES == 0


def multiply(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x @ weight.T, in float32. Both are contiguous matrices of one dtype."""
    (outputs, depth), threads = weight.shape, torch.get_num_threads()
    assert x.is_contiguous() and (x.dtype, x.shape[1]) == (weight.dtype, depth)
    tag, functions = compiled(weight.dtype)
    target = torch.empty(len(x), outputs, dtype=torch.float32)
    panels = target.new_empty(min(len(x) + LANES, _MOST_ROWS), depth)
    scratch, claimed = target.new_empty(threads, _SCRATCH_FLOATS), np.zeros(1, np.int64)
    for first in range(0, len(x), _MOST_ROWS):
        factors = x.data_ptr() + first * depth * x.itemsize, weight.data_ptr()
        sizes = min(_MOST_ROWS, len(x) - first), outputs, depth
        product = _Product(tag, *factors, *sizes, panels, target[first:], scratch, threads, claimed)
        words = words_of(product)
        for function in functions:
            claimed[0] = 0
            _in_parallel()(function, words.ctypes.data, threads, 0)
    return target


@cache
def compiled(dtype: torch.dtype) -> tuple[Tag, list[int]]:
    tag = tag_of(WeightFormat.of(dtype))
    signature = types.void(types.CPointer(type_of(_Product(tag))))
    return tag, [_address(work, signature) for work in (_lay_out, _multiply_strips)]


@cache
def _in_parallel() -> Any:
    """None in a build of torch without OpenMP."""
    if function := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    return function


def _address(work: Callable[[_Product, int, Pointer], None], signature: Any) -> int:
    def entry(product: Any) -> None:
        op = product[0]
        share = fetch_and_add(op.claimed, 0, 1)
        while share < op.shares:
            work(op, share, advance(op.scratch, share * _SCRATCH_FLOATS))
            share = fetch_and_add(op.claimed, 0, 1)

    return compiled_address(entry, signature, work.__name__)


@kernel
def _lay_out(op: _Product, share: int, scratch: Pointer) -> None:
    vectors = op.depth // LANES
    for first in range(0, op.rows, LANES):
        for vector in range(vectors * share // op.shares, vectors * (share + 1) // op.shares):
            for row in range(LANES):  # the last row fills up the last panel
                x = advance(weights_at(op.tag, op.x), min(first + row, op.rows - 1) * op.depth)
                store_widened(op.tag, advance(scratch, row * LANES), x, vector)
            square = advance(op.panels, first * op.depth + vector * LANES * LANES)
            for index in range(LANES):
                for row in range(LANES):
                    square[index * LANES + row] = scratch[row * LANES + index]


@kernel
def _multiply_strips(op: _Product, share: int, scratch: Pointer) -> None:
    width, sums = (op.rows + LANES - 1) // LANES * LANES, advance(scratch, _STRIP * _STRIDE)
    end = op.outputs * (share + 1) // op.shares
    for first in range(op.outputs * share // op.shares, end, _STRIP):
        count = min(_STRIP, end - first)
        for index in range(0, count * width, LANES):
            store(sums, index, splat(0.0))
        for start in range(0, op.depth, _PIECE):
            depth = min(_PIECE, op.depth - start)
            _widen(op, first * op.depth + start, count, depth, scratch)
            # As much of the next strip is fetched as has been used of this one.
            upcoming = floats_at(op.weights + 2 * ((first + _STRIP) * op.depth + _STRIP * start))
            for row in range(0, width, LANES):
                panel, own = advance(op.panels, row * op.depth + start * LANES), advance(sums, row)
                multiply_add(
                    _FLOATS, scratch, _STRIDE, count, panel, 0, 1, depth, own, width, upcoming
                )
        for row in range(op.rows):
            for output in range(count):
                op.target[row * op.outputs + first + output] = sums[output * width + row]


@kernel
def _widen(op: _Product, start: int, count: int, depth: int, strip: Pointer) -> None:
    for output in range(count):
        weights = advance(weights_at(op.tag, op.weights), start + output * op.depth)
        for vector in range(depth // LANES):
            store_widened(
                op.tag, advance(strip, output * _STRIDE + vector * LANES), weights, vector
            )
