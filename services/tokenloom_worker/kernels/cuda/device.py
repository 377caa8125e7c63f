"""All that differs between a card and the CPU tensors that Triton's interpreter runs on."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from numpy.typing import NDArray


class Device:
    """Nothing here waits for the card, except the function that `fetch` returns."""

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self._is_card = device.type == "cuda"
        self.kind, self.multiprocessors, self.large_tiles = "interpreter", 1, False
        if self._is_card:
            card = torch.cuda.get_device_properties(device)
            self.kind = f"sm_{card.major}{card.minor} triton {triton.__version__}"
            self.multiprocessors, self.large_tiles = card.multi_processor_count, card.major == 9

    def select(self) -> None:
        """Triton launches on the calling thread's current card."""
        if self._is_card:
            torch.cuda.set_device(self.torch)

    def send(self, values: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        staged = torch.from_numpy(values)
        staged = staged.pin_memory() if self._is_card else staged
        if into is None:
            return staged.to(self.torch, non_blocking=True)
        return into[: len(values)].copy_(staged, non_blocking=True)

    def fetch(self, *tensors: torch.Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Starts to copy them. The function waits for that alone, and for no work queued later."""
        copies = [tensor.to("cpu", non_blocking=self._is_card, copy=True) for tensor in tensors]
        copied = torch.cuda.current_stream(self.torch).record_event() if self._is_card else None

        def wait() -> list[NDArray[Any]]:
            if copied is not None:
                copied.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def capture(self, launch: Callable[[], object]) -> Callable[[], object]:
        """A CUDA graph of work that allocates nothing. It runs once first, to compile."""
        if not self._is_card:
            return launch
        launch()
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            launch()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector may free an old graph or unload a kernel, and either would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
