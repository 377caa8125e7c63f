"""What Triton needs in order to launch a kernel. It builds its launcher in C, at run time."""

import os
import shutil
import subprocess
import sys
import sysconfig
from typing import NamedTuple

import torch

from tokenloom_worker.checkpoint.faults import one_line

_COMPILING_SECONDS = 60


class Lack(NamedTuple):
    what: str  # follows "the tuned decoder lacks"
    problem: str
    remedy: str


def lack() -> Lack | None:
    """What Triton lacks on a machine where torch sees a GPU. None if nothing."""
    if torch.version.hip:
        problem = f"torch {torch.__version__} is built for ROCm, and the kernels are for NVIDIA"
        return Lack("kernels for ROCm", problem, "For speed, run vLLM or llama.cpp as --upstream.")
    try:
        from triton.backends.nvidia.driver import libcuda_dirs
    except ImportError as error:
        remedy = "Install torch again: on Linux, a CUDA build brings Triton."
        return Lack("Triton", f"Triton cannot be imported: {one_line(error)}", remedy)
    if found := _lack_of_compiler():
        return found
    try:
        libcuda_dirs()
    except (AssertionError, OSError, subprocess.SubprocessError):
        remedy = "Run ldconfig, or set TRITON_LIBCUDA_PATH to the folder that holds it."
        return Lack("libcuda.so.1", "Triton cannot find the driver's libcuda.so.1", remedy)
    return None


def _lack_of_compiler() -> Lack | None:
    """Chooses the compiler and the headers as Triton does."""
    named = os.environ.get("CC")
    choices = ("gcc", "clang") if named is None else (named,)
    if not (compiler := next(filter(None, map(shutil.which, choices)), None)):
        absent = "gcc and clang are" if named is None else f"CC={named!r} is"
        problem = f"Triton needs a C compiler, and {absent} not found"
        return Lack("a C compiler", problem, "Install gcc, or set CC to a compiler.")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    headers = sysconfig.get_paths(scheme)["include"]
    command = [compiler, "-fsyntax-only", f"-I{headers}", "-x", "c", "-"]
    try:
        ended = subprocess.run(
            command, input=b"#include <Python.h>\n", capture_output=True, timeout=_COMPILING_SECONDS
        )
        if not ended.returncode:
            return None
        lines = ended.stderr.decode(errors="replace").splitlines() or ["it gives no reason"]
        reason = next((line for line in lines if "error" in line), lines[-1])
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = one_line(error)
    if "Python.h" in reason.partition("error")[2]:  # the including file is named before "error"
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        remedy = f"Install Python's headers: {package} on Debian and Ubuntu."
        return Lack("Python's headers", f"Triton needs Python.h, which is not in {headers}", remedy)
    remedy = "Install gcc with the C library's headers (build-essential), or set CC to a compiler."
    return Lack(
        "a C compiler", f"Triton needs a C compiler, and {compiler} fails: {reason}", remedy
    )
