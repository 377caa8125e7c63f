"""A machine's GPU as loading sees it, for a machine that has none."""

import os
from dataclasses import dataclass

import torch

from tokenloom_worker.loading import checkpoint, placement
from tokenloom_worker.loading.placement import Placement


def add_cards(monkeypatch, count=2):
    """torch reports them, and Triton finds a driver. Nothing can be put on them."""
    answers = {
        "is_available": True,
        "device_count": count,
        "get_device_capability": (9, 0),
        "set_device": None,
        "mem_get_info": (700, 800),
        "memory_reserved": 100,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", "/driver")


@dataclass(frozen=True)
class _Interpreted(Placement):
    on_gpu = True

    def of_rank(self, rank):
        return self

    def free_bytes(self):
        return 2**24


def add_interpreted_card(monkeypatch):
    """Loading takes a GPU's path. The tensors are the CPU's, and kernels run in the interpreter."""

    def choose(*arguments):
        with monkeypatch.context() as for_now:
            add_cards(for_now)
            chosen = placement.choose_placement(*arguments)
        return _Interpreted(**vars(chosen) | {"device": torch.device("cpu")})

    monkeypatch.setattr(checkpoint, "choose_placement", choose)


def add_program(monkeypatch, folder, name, script):
    (path := folder / name).write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
