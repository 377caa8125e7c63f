"""Says what the figures were measured on."""

import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.isolation import ROOT
from benchmarks.section import CORES, Setup

_PACKAGES = ("torch", "numba", "transformers", "sentence-transformers", "grpcio")
_VECTOR_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimd", "sve")


def describe(setup: Setup) -> dict[str, str]:
    cpu = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpu)
    flags = ", ".join(flag for flag in _VECTOR_FLAGS if flag in cpu.split())
    peer = re.search(r"version: (.*)", _output(setup.program("llama-server"), "--version"))
    packages = ", ".join(f"{package} {version(package)}" for package in _PACKAGES)
    return {
        "Processor": f"{CORES} cores of {name[1] if name else platform.machine()}, with {flags}",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Python": f"{platform.python_version()}, with {packages}",
        "llama.cpp": peer[1],
    }


def commit() -> str:
    """Changes to Markdown do not count, since the command itself makes some."""
    changes = _output("git", "status", "--porcelain", "--untracked-files=no", "--", ":!*.md")
    return _output("git", "rev-parse", "--short", "HEAD") + ("+changes" if changes else "")


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, cwd=ROOT, stderr=subprocess.STDOUT, text=True).strip()
