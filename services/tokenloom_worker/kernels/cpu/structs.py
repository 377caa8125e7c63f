"""Hands a NamedTuple to compiled code as a C struct. The fields' annotations give the layout.

Python fills a pointer field with an array, a tensor or None, and keeps that alive. A kernel sees a
raw pointer there, so no reference is counted while tasks run.
"""

import struct
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import torch
from numba import types
from numpy.typing import NDArray

from tokenloom_worker.kernels.cpu.formats import Tag

Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]


def type_of(value: Any, annotation: Any = None) -> Any:
    """The Numba type. Every member takes eight bytes, so the struct has no padding."""
    if hasattr(value, "_fields"):
        members = map(type_of, value, type(value).__annotations__.values())
        return types.BaseTuple.from_types(list(members), type(value))
    if annotation == Tag:
        return types.UniTuple(types.int64, len(value))
    return {int: types.int64, float: types.float64}.get(annotation) or annotation.__metadata__[0]


def words_of(value: Any) -> NDArray[np.int64]:
    return np.fromiter(_words(value), np.int64)


def _words(value: Any) -> Iterator[int]:
    for member, annotation in zip(value, type(value).__annotations__.values(), strict=True):
        if isinstance(member, np.ndarray):
            yield member.ctypes.data
        elif isinstance(member, torch.Tensor):
            yield member.data_ptr()
        elif isinstance(member, tuple):
            yield from member if annotation == Tag else _words(member)
        elif annotation is float:
            yield from struct.unpack("q", struct.pack("d", member))
        else:
            yield member or 0
