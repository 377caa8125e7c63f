"""What the ranks of a model do together, through torch.distributed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from tokenloom_worker.batch import DeviceLostError
from tokenloom_worker.ranks.followers import Followers

Part = TypeVar("Part")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A first start compiles kernels between collectives. While serving, --stall-timeout is the limit.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)

# torch 2.13 renamed all_gather_into_tensor.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Ranks:
    """All the ranks, as rank `index` sees them. By default there is only one rank."""

    def __init__(self, index: int = 0, count: int = 1, followers: Followers | None = None) -> None:
        self.index, self.count = index, count
        self._followers = followers
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def lost(self) -> str | None:
        """How another rank ended, if one has."""
        return self._followers.loss if self._followers else None

    def connect(self, rendezvous_fd: int, device: torch.device) -> None:
        """The ranks find each other through a file that they all have open."""
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        self._device, on_gpu = device, device.type == "cuda"
        with nullcontext() if on_gpu else _batch_threads():
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=dist.FileStore(f"/proc/self/fd/{rendezvous_fd}", self.count),  # type: ignore[attr-defined]
                rank=self.index,
                world_size=self.count,
                timeout=_COLLECTIVE_TIMEOUT,
                device_id=device if on_gpu else None,
            )

    def everywhere(
        self,
        work: Callable[Concatenate[Part, Arguments], Result],
        part: Part,
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result:
        """Rank 0 calls this, and each rank does the work on its own part of the model."""
        if not self._followers:
            return work(part, *arguments, **options)
        try:
            self._followers.send((work, arguments, options))
            return work(part, *arguments, **options)
        except Exception as error:
            self._followers.raise_if_lost()
            # Even a failed allocation is fatal, since the other ranks have gone on with the step.
            raise DeviceLostError(f"{type(error).__name__}: {error}") from error

    def prepare_to_join(self, part: torch.Tensor) -> None:
        """Reserves `join`'s buffer.

        A step must not run out of memory, and CUDA graphs keep the buffer's address.
        """
        if (size := self.count * part.nbytes) > len(self._scratch):
            self._scratch = part.new_empty(size, dtype=torch.uint8)

    def join(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        """All-gathers every rank's [rows, width] side by side into `whole`, up to its width."""
        parts = self._scratch[: self.count * part.nbytes].view(part.dtype).view(-1, *part.shape)
        with _exchanging():
            if part.is_cuda:
                _all_gather(parts.flatten(0, 1), parts[self.index].copy_(part))
            else:  # gloo's all-gather goes round a ring, and takes twice as long
                dist.all_to_all_single(parts, part.expand_as(parts).contiguous())
        width = part.shape[1]
        full, rest = divmod(whole.shape[1], width)
        whole[:, : full * width].unflatten(1, (full, width)).copy_(parts[:full].transpose(0, 1))
        if rest:
            whole[:, -rest:].copy_(parts[full, :, :rest])

    def share(self, values: torch.Tensor) -> None:
        """Gives every rank the values that rank 0 has."""
        with _exchanging():
            dist.broadcast(values, 0)

    def all_reduce_min(self, value: int) -> int:
        if self.count == 1:
            return value
        values = torch.tensor([value], device=self._device)
        with _exchanging():
            dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)


class ExchangeError(Exception):
    """A collective failed, usually only because another rank has ended."""


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ExchangeError(str(error)) from error


@contextmanager
def _batch_threads() -> Iterator[None]:
    """Threads that start in this block do not preempt the thread that wakes them.

    gloo's threads otherwise would, and then spin on a lock which the waker holds. Without a spare
    core, that makes a collective three times as slow.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    with suppress(OSError):  # some sandboxes have one policy only
        os.sched_setscheduler(0, os.SCHED_BATCH, priority)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, policy, priority)
