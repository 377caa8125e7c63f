"""How kernels are compiled, and where their machine code is kept."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: LLVM may then neither reorder nor fuse arithmetic, so the source fixes every bit.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# The lock's holder may be frozen, and a replica's step must end well within --stall-timeout.
_LOCK_SECONDS = 20.0
_c_functions: list[Any] = []  # own the code behind the addresses that were handed out


def kernel(function: Function) -> Function:
    """Compiles a function that only other kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a kernel from a function that maps argument types to a signature and an IR emitter."""
    return cast(Callable[..., Any], numba.extending.intrinsic(typer))


@cache
def target_has(feature: str) -> bool:
    """Whether the processor that Numba compiles for has a feature, as LLVM names it."""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


@cache
def entry_point(function: Function) -> Function:
    """The compiled form of a function that Python calls. Its machine code is cached on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    _keep_on_disk(compiled, function)
    return cast(Function, compiled)


def compiled_address(function: Callable[..., None], signature: Any, name: str) -> int:
    """Of a C function, cached on disk. `name` and `signature` must fix what `function` does."""
    # Symbols are named after the function, and all of a process's machine code shares them.
    variant = hashlib.sha256(str(signature).encode()).hexdigest()[:8]
    function.__name__ = function.__qualname__ = f"{name}_{variant}"
    options = {"error_model": "numpy"}
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, options)
    _keep_on_disk(compiled, function)
    compiled.compile()
    _c_functions.append(compiled)
    return int(compiled.address)


def _keep_on_disk(compiled: Any, function: Callable[..., Any]) -> None:
    folder = _cache_folder() / function.__name__
    try:
        compiled._cache = _DiskCache(function, folder)  # as enable_caching() does
    except OSError as error:
        _warn_of_no_cache(error.strerror)
    else:
        compiled.compile = partial(_compile_in_turn, compiled.compile, folder.with_suffix(".lock"))


class _DiskCache(FunctionCache):  # type: ignore[misc]
    """One function's machine code, in a folder of its own. No failure here stops a worker."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder):
            pass  # where it cannot write, Numba silently takes a folder that all revisions share
        # Numba takes the folder from its global config, at this moment only.
        default, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            super().__init__(function)
        finally:
            numba.config.CACHE_DIR = default

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception as error:  # a damaged pickle can raise any kind
            log.warning(
                "compiling again, as the kernels in %s cannot be read: %r", self._folder, error
            )
            self._discard()
            return None

    def save_overload(self, signature: Any, code: Any) -> None:
        try:
            super().save_overload(signature, code)
        except Exception as error:  # also a damaged index that could not be discarded
            _warn_of_no_cache(getattr(error, "strerror", None) or repr(error))
            # The index is written first, and may now point at an older file with other code.
            self._discard()

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # Numba's own key covers a closure's kernels, which pickle differently in each process.
        return signature, codegen.magic_tuple()

    def _discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _compile_in_turn(compile_or_load: Callable[..., Any], lock: Path, *signature: Any) -> Any:
    """Ranks and replicas start together. One compiles, and the others then find its code."""
    with ExitStack() as held:
        with suppress(OSError):  # the lock only saves time, and its Timeout is an OSError
            held.enter_context(FileLock(lock, timeout=_LOCK_SECONDS))
        return compile_or_load(*signature)


@cache
def _warn_of_no_cache(cause: str) -> None:
    log.warning(
        "kernels compile at every start: cannot write to %s (%s). "
        "Set NUMBA_CACHE_DIR to a writable folder with room.",
        _cache_folder(),
        cause,
    )


@cache
def _cache_folder() -> Path:
    # Numba notices a change to an entry point's own file only, so each revision gets a folder.
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(numba.config.CACHE_DIR or user_cache / "tokenloom" / "kernels") / _revision()


def _revision() -> str:
    kernels, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*kernels.glob("*.py"), *kernels.glob("cpu/**/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
