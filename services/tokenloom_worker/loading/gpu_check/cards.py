"""Finds why torch sees no GPU. torch says little, so the driver and the PCI bus are asked too."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from tokenloom_worker.checkpoint.faults import Cause, one_line

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # which includes cards that have no display
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_ANSWER_SECONDS = 20  # a driver that was idle takes some to wake its cards
_INSTALL_TORCH = "Install a CUDA build of torch, such as PyPI's"


class ListedCard(NamedTuple):
    name: str
    driver: str


def listed_card() -> ListedCard | None:
    """The first card that nvidia-smi lists, whatever CUDA_VISIBLE_DEVICES says."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        text = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=_ANSWER_SECONDS, text=True
        )
        name, driver = text.partition("\n")[0].rsplit(", ", 1)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return ListedCard(name, driver)


def why_unseen() -> Cause | None:
    """For a torch that sees no GPU. None if the machine shows no NVIDIA card either.

    The remedy is the start of a sentence.
    """
    if not (card := listed_card()) and not _is_on_the_bus():
        return None
    cannot = f"cannot use this machine's {card.name if card else 'NVIDIA card'}"
    if not torch.backends.cuda.is_built() or torch.version.hip:
        built_for = "is built for ROCm" if torch.version.hip else "is built without CUDA"
        return Cause(f"{cannot}: torch {torch.__version__} {built_for}", _INSTALL_TORCH)
    error, cuda = _error_of_torch(), str(torch.version.cuda)
    oldest = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
    # NVIDIA's compatibility package lets an older driver work, so torch's error decides.
    if "too old" in error or "forward compatibility" in error:
        driver = f"driver {card.driver}" if card else "its driver"
        remedy = (
            f"Install {f'driver {oldest} or later' if oldest else 'a newer driver'}, "
            "or a build of torch for the CUDA version that nvidia-smi shows"
        )
        return Cause(f"{cannot}: {driver} is too old for torch's CUDA {cuda}", remedy)
    if not card:
        remedy = "Install or reload NVIDIA's driver, start a container with --gpus all"
        return Cause(f"{cannot}, which nvidia-smi does not list either: {error}", remedy)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        problem = f"{cannot}, with CUDA_VISIBLE_DEVICES={visible!r}: {error}"
        return Cause(problem, "Unset that variable, name a card in it")
    remedy = "Check this user's access to /dev/nvidia*, reboot if the driver was just updated"
    return Cause(f"{cannot}, although nvidia-smi lists it: {error}", remedy)


def _is_on_the_bus() -> bool:
    """The PCI bus shows a card even with no driver, or in a container that was given no GPU."""
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def _error_of_torch() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return one_line(error)
    return "torch counts no GPUs"
