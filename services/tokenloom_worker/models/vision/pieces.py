"""Runs a torch model in short pieces, whose bits do not depend on the number of threads.

A library that spreads one product over its threads may sum in another order for each number of
them. Here every operation runs on one thread. The slow ones are first cut into pieces by their
shapes alone, and the pieces are shared out.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PIECE_PRODUCTS = 2**29  # multiply-adds: some tens of milliseconds on one core
_MIN_ROWS = 128  # with fewer, a product waits for its weights
_PIECE_VALUES = 2**21  # for an operation that treats each row alone
_BY_ROW = (functional.gelu, functional.silu, functional.layer_norm)


class Crew:
    """Threads on which torch uses no further threads."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._enlisting = threading.Lock()
        self._pool = ThreadPoolExecutor(threads, "tower", self.enlist)

    def enlist(self) -> None:
        """Makes the calling thread such a thread, for good."""
        with self._enlisting:
            if (usual := torch.get_num_threads()) > 1:
                torch.set_num_threads(1)
                # That also set the number with which any new thread begins.
                resetting = threading.Thread(target=torch.set_num_threads, args=[usual])
                resetting.start()
                resetting.join()

    def run(self, pieces: Sequence[Callable[[], object]]) -> None:
        first, *others = pieces
        running = [self._pool.submit(torch.inference_mode()(piece)) for piece in others]
        first()
        for future in running:
            future.result()


class InPieces(TorchFunctionMode):
    """`pause` is called between pieces. It may wait, or raise to abandon the work."""

    def __init__(self, crew: Crew, pause: Callable[[], None]) -> None:
        super().__init__()
        self._crew, self._pause = crew, pause

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._pause()
        kwargs = kwargs or {}
        if func is functional.linear and args[0].is_cpu and not kwargs:
            return self._linear(*args)
        is_attention = func is functional.scaled_dot_product_attention and len(args) == 3
        is_plain = not (kwargs.get("is_causal") or kwargs.get("enable_gqa"))
        if is_attention and is_plain and args[0].is_cpu and args[0].dim() == 4:
            return self._attention(*args, **kwargs)
        if func in _BY_ROW and args[0].is_cpu and _splits_by_row(func, args, kwargs):
            rows = args[0].reshape(-1, args[0].shape[-1])
            return self._by_entry(func, rows, args[1:], kwargs).view(args[0].shape)
        if func is functional.conv2d and args[0].is_cpu and args[0].dim() == 4:
            return self._by_entry(func, args[0], args[1:], kwargs)
        return func(*args, **kwargs)

    def _by_entry(self, func: Any, x: Tensor, args: Any, kwargs: Any) -> Tensor:
        """For an operation that treats each of `x[0]`, `x[1]` and so on alone."""
        size = max(1, _PIECE_VALUES // x[0].numel())
        first: Tensor = func(x[:size], *args, **kwargs)
        if len(x) <= size:
            return first
        out = first.new_empty(len(x), *first.shape[1:])
        out[:size] = first

        def piece(own: slice) -> None:
            out[own] = func(x[own], *args, **kwargs)

        self._run([partial(piece, own) for own in _slices(len(x), size)[1:]])
        return out

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        out = rows.new_empty(len(rows), len(weight))
        height = max(_MIN_ROWS, _PIECE_PRODUCTS // weight.numel())
        width = max(_MIN_ROWS, 2 * _PIECE_PRODUCTS // (height * weight.shape[1]))

        def piece(own: slice, outputs: slice) -> None:
            own_bias = None if bias is None else bias[outputs]
            out[own, outputs] = functional.linear(rows[own], weight[outputs], own_bias)

        tall, wide = _slices(len(rows), height), _slices(len(weight), width)
        self._run([partial(piece, own, outputs) for own in tall for outputs in wide])
        return out.view(*x.shape[:-1], len(weight))

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any
    ) -> Tensor:
        """Takes [batch, heads, tokens, head size]."""
        batch, heads, tokens, size = query.shape
        out = query.new_empty(batch, heads, tokens, value.shape[-1])
        mask = None if attn_mask is None else attn_mask.expand(batch, heads, tokens, key.shape[2])
        queries = max(_MIN_ROWS, _PIECE_PRODUCTS // (2 * size * key.shape[2]))

        def piece(*own: slice) -> None:
            out[own] = functional.scaled_dot_product_attention(
                query[own],
                key[own[:2]],
                value[own[:2]],
                mask if mask is None else mask[own],
                **options,
            )

        self._run(
            [
                partial(piece, entry, own_heads, own_tokens)
                for entry in _slices(batch, 1)
                for own_heads in _slices(heads, max(1, queries // tokens // 2))
                for own_tokens in _slices(tokens, queries)
            ]
        )
        return out

    def _run(self, pieces: Sequence[Callable[[], object]]) -> None:
        for wave in _slices(len(pieces), self._crew.threads):
            self._pause()
            self._crew.run(pieces[wave])


def _splits_by_row(func: Any, args: Any, kwargs: Any) -> bool:
    if args[0].numel() <= _PIECE_VALUES or kwargs.get("inplace"):
        return False
    return func is not functional.layer_norm or len(args[1]) == 1


def _slices(count: int, size: int) -> list[slice]:
    return [slice(first, first + size) for first in range(0, count, size)]
