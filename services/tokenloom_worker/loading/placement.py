"""Chooses the device that a model runs on, and says how much of the machine is there to use."""

import re
import sys
from dataclasses import dataclass, replace

import torch
import transformers

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker import resources
from tokenloom_worker.checkpoint.faults import Cause
from tokenloom_worker.loading.gpu_check import cards, toolchain
from tokenloom_worker.resources import GIB

_OLDEST_CARD = (8, 0)  # the first with bfloat16 products
_CHECK_ACCESS = "Check nvidia-smi, CUDA_VISIBLE_DEVICES and the container's access to GPUs"
_MAKE_ROOM = "Free some, or pass --tensor-parallel, --quantize int8 or --dtype bfloat16."


@dataclass(frozen=True)
class Placement:
    device: torch.device
    threads: int = 1
    ranks: int = 1  # the other ranks of a split model take the cards that follow `device`
    card_sharers: int = 1  # workers on the same card, this one included
    warning: Finding | None = None  # why a GPU is passed over, or why it gets no tuned kernels
    lack: str = ""  # in the second case: what the tuned decoder lacks on this machine

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def of_rank(self, rank: int) -> "Placement":
        if not self.on_gpu:
            return self
        return replace(self, device=torch.device("cuda", self.device.index + rank))

    def select_card(self) -> None:
        """Call it after the kernel check's process: a card in exclusive mode admits only one."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index)

    def configure_libraries(self) -> None:
        torch.set_num_threads(self.threads)
        transformers.logging.set_verbosity_error()  # its warnings become findings, or do not apply
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()

    def free_bytes(self) -> int:
        """Workers that share a card load at the same time, so each keeps to an equal share."""
        if not self.on_gpu:
            return resources.available_memory_bytes()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        share = total // self.card_sharers
        return max(0, min(free, share - torch.cuda.memory_reserved(self.device)))

    def check_room(self, weight_bytes: int, remedy: str = _MAKE_ROOM, why: str = "") -> None:
        if weight_bytes > (free := self.free_bytes()):
            message = (
                f"too little GPU memory: the weights take {weight_bytes / GIB:.3g} GiB"
                f"{why and f' ({why})'}, and {free / GIB:.3g} GiB of {self.device} is available"
            )
            raise Fault("weights", message, remedy, SETUP)


def choose_placement(
    wanted: str, threads: int | None = None, ranks: int = 1, neighbours: int = 1, place: int = 0
) -> Placement:
    """`wanted` is --device. This worker is number `place` of the machine's `neighbours`."""
    threads = threads or max(1, resources.available_cores() // (neighbours * ranks))
    on_cpu = Placement(torch.device("cpu"), threads, ranks)
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", wanted)):
        raise _refusal(wanted, "is not a device", "Use auto, cpu, cuda or cuda:N.")
    if wanted == "cpu":
        return on_cpu
    if not torch.cuda.is_available():
        if (cause := cards.why_unseen()) or wanted != "auto":
            return _fall_back_to_cpu(on_cpu, wanted, cause or _no_card())
        return on_cpu
    count = torch.cuda.device_count()
    places = 1 if match[1] else max(1, count // ranks)
    index = int(match[1]) if match[1] else place % places * ranks
    if index + ranks > count:
        needs = f"needs GPU {index}"
        if ranks > 1:
            needs = f"with --tensor-parallel {ranks} needs GPUs {index} to {index + ranks - 1}"
        raise _refusal(wanted, f"{needs}, and {count} are visible", f"{_CHECK_ACCESS}.")
    oldest = min(range(index, index + ranks), key=torch.cuda.get_device_capability)
    if not torch.version.hip and torch.cuda.get_device_capability(oldest) < _OLDEST_CARD:
        problem = f"found a {torch.cuda.get_device_name(oldest)}, which is older than Ampere"
        return _fall_back_to_cpu(on_cpu, wanted, Cause(problem, "Use a newer card"))
    sharers = len(range(place % places, neighbours, places)) or 1
    on_gpu = Placement(torch.device("cuda", index), threads, ranks, sharers)
    if not (lack := toolchain.lack()):
        return on_gpu
    warning = Finding("device", f"the tuned GPU kernels cannot run: {lack.problem}", lack.remedy)
    return replace(on_gpu, warning=warning, lack=lack.what)


def _no_card() -> Cause:
    if torch.backends.cuda.is_built():
        return Cause("needs a GPU, and neither torch nor nvidia-smi finds one", _CHECK_ACCESS)
    problem = f"needs CUDA, and torch {torch.__version__} has none"
    return Cause(problem, "Install a CUDA build of torch")


def _fall_back_to_cpu(on_cpu: Placement, wanted: str, cause: Cause) -> Placement:
    remedy = f"{cause.remedy}, or pass --device cpu."
    if wanted != "auto":
        raise _refusal(wanted, cause.problem, remedy)
    message = f"the model runs on the CPU, as --device auto {cause.problem}"
    return replace(on_cpu, warning=Finding("device", message, remedy))


def _refusal(wanted: str, problem: str, remedy: str) -> Fault:
    return Fault("device", f"--device {wanted} {problem}", remedy, SETUP)
