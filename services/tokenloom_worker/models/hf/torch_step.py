"""What every network that runs on torch does around a step."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from tokenloom_worker.batch import DeviceLostError, Floats


@contextmanager
def torch_step(device: torch.device | None = None, by_default: bool = True) -> Iterator[None]:
    """Enters inference mode, and makes a GPU `device` the current one on this thread.

    With `by_default`, new tensors go to that GPU too. That costs a Python call in each operation.
    """
    try:
        with torch.inference_mode(), ExitStack() as stack:
            if device and device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
                if by_default:
                    stack.enter_context(device)
            yield
    except RuntimeError as error:
        # The CPU allocator has no exception class of its own.
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise MemoryError(str(error)) from error
        if isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error):
            raise DeviceLostError(str(error)) from error
        raise


def last_states(output: Any) -> torch.Tensor:
    """[tokens, width], from the output for a batch of one."""
    if not getattr(output, "hidden_states", None) or output.hidden_states[-1].dim() != 3:
        raise NotImplementedError("the model gives no state for each token")
    states: torch.Tensor = output.hidden_states[-1][0]
    return states


def joined(parts: Sequence[torch.Tensor]) -> Floats:
    """Tensors of [rows, width], as one array."""
    if not parts:
        return np.empty((0, 0), np.float32)
    whole = parts[0] if len(parts) == 1 else torch.cat(list(parts))
    return whole.float().cpu().numpy()
