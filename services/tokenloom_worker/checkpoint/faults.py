"""Turns an error in loading into one line that names its true cause, with a remedy."""

import errno
import json
import logging
import os
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom_service.findings import SETUP, Fault
from tokenloom_service.process import ServiceError

log = logging.getLogger(__name__)

COPY_AGAIN = "Download or copy it again."
REPORT_IT = "Report it as a bug in tokenloom, with the trace above."

_LFS_POINTER = b"version https://git-lfs"
_OUR_CODE = Path(__file__).parents[1]
_PROGRAMMING_ERRORS = (AssertionError, AttributeError, LookupError, NameError, TypeError)
_NETWORK_PACKAGES = ("httpcore", "httpx", "requests", "urllib3")  # and httpx2 and the like


class Cause(NamedTuple):
    """Something that the machine lacks. No change to a checkpoint would help."""

    problem: str
    remedy: str


MEMORY = Cause("out of memory", "Free some, or lower --max-running or --max-model-len.")
FULL_DISK = Cause("a disk is full, or a limit on files' size is reached", "Make room on it.")
READ_ONLY = Cause("a disk is read-only", "Mount it so that it can be written.")
NO_ACCESS = Cause("access is denied", "Give this user access to it.")
NETWORK = Cause("a download failed", "Check the network, any proxy and HF_HUB_OFFLINE.")
_BAD_DISK = Cause("a disk or a network mount failed", "Check it, and the kernel's log.")
_NO_FILES = Cause("too many files are open", "Raise the limit, with `ulimit -n`.")
_NO_KERNEL = Cause(
    "transformers cannot load a kernel from the hub",
    "Start once with the hub in reach, or serve the model that this one was quantised from.",
)
_NO_PACKAGE = Cause("a package is missing or broken", "Install the package that it names.")

# torch and the Rust libraries report an OS error only as text, so messages are searched for these.
_CAUSE_BY_TEXT = {
    os.strerror(errno.ENOMEM): MEMORY,
    "can't allocate memory": MEMORY,
    "out of memory": MEMORY,
    "bad_alloc": MEMORY,
    "_ALLOC_FAILED": MEMORY,
    "failed to map segment": MEMORY,
    "can't start new thread": Cause("no thread can be started", "Raise the limit on processes."),
    os.strerror(errno.ENOSPC): FULL_DISK,
    os.strerror(errno.EDQUOT): FULL_DISK,
    os.strerror(errno.EFBIG): FULL_DISK,
    os.strerror(errno.EROFS): READ_ONLY,
    os.strerror(errno.EACCES): NO_ACCESS,
    os.strerror(errno.EPERM): NO_ACCESS,
    os.strerror(errno.EIO): _BAD_DISK,
    os.strerror(errno.ESTALE): _BAD_DISK,
    os.strerror(errno.ENOTCONN): _BAD_DISK,
    os.strerror(errno.EMFILE): _NO_FILES,
    "Failed to find C compiler": Cause("Triton needs a C compiler", "Install gcc, or set CC."),
}


@contextmanager
def blaming(
    check: str, what: object, remedy: str = COPY_AGAIN, we_parse: bool = False
) -> Iterator[None]:
    """For code that reads a checkpoint: an error with no known cause is blamed on the checkpoint.

    Set `we_parse` where our own code parses the file, so that a KeyError is not taken for a bug.
    """
    try:
        yield
    except Fault:
        raise
    except Exception as error:  # transformers and its readers raise every kind
        raise_if_not_the_checkpoints(error, check, what, we_parse)
        if "trust_remote_code" in str(error):
            message = f"{what} needs Python code that comes with the checkpoint"
            remedy = "Read that code, and pass --trust-remote-code if you trust it."
            raise Fault(check, message, remedy, SETUP) from error
        raise Fault(check, f"cannot load {what}: {one_line(error)}", remedy) from error


@contextmanager
def explaining(check: str, doing: str, remedy: str = REPORT_IT) -> Iterator[None]:
    """For all other code: an error with no known cause is taken for a bug."""
    try:
        yield
    except ServiceError:
        raise
    except Exception as error:
        raise _outside_fault(error, check, doing) or _bug(error, check, doing, remedy) from error


def raise_if_not_the_checkpoints(
    error: Exception, check: str, what: object, we_parse: bool = False
) -> None:
    doing = f"loading {what}"
    if fault := _outside_fault(error, check, doing):
        raise fault from error
    place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    if not we_parse and isinstance(error, _PROGRAMMING_ERRORS) and place.is_relative_to(_OUR_CODE):
        raise _bug(error, check, doing, REPORT_IT) from error


def outside_cause(error: BaseException) -> tuple[Cause, BaseException] | None:
    """The cause and the error that shows it, searched for through the chain of wrapped errors."""
    for link in reversed(chain(error)):
        if isinstance(link, MemoryError):
            return MEMORY, link
        if isinstance(link, ConnectionError) or type(link).__module__.startswith(_NETWORK_PACKAGES):
            return NETWORK, link
        if cause := next((c for text, c in _CAUSE_BY_TEXT.items() if text in str(link)), None):
            return cause, link
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_code.co_name == "get_kernel" for frame, _ in frames):  # raises any type
        return _NO_KERNEL, error
    return (_NO_PACKAGE, error) if isinstance(error, ImportError) else None


def chain(error: BaseException) -> list[BaseException]:
    """The error, then each earlier error that led to it."""
    links = [error]
    while (earlier := links[-1].__cause__ or links[-1].__context__) and earlier not in links:
        links.append(earlier)
    return links


def one_line(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return textwrap.shorten(text, 400, break_long_words=False)


def read_json(path: Path, kind: type = dict) -> Any:
    """An absent file reads as an empty object or array."""
    with blaming("config", path, "Mend it, or copy it again."):
        value = json.loads(path.read_bytes()) if path.exists() else kind()
        if not isinstance(value, kind):
            raise ValueError(f"it must hold a JSON {'object' if kind is dict else 'array'}")
    return value


def refuse_pointers(*paths: Path) -> None:
    for path in filter(Path.is_file, paths):
        with blaming("files", path), path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                message = f"{path} is a Git LFS pointer, not the file itself"
                raise Fault("files", message, "Run `git lfs pull` in its folder.")


def _outside_fault(error: Exception, check: str, doing: str) -> Fault | None:
    if not (found := outside_cause(error)):
        return None
    cause, shown = found
    return Fault(check, f"{cause.problem}, while {doing}: {one_line(shown)}", cause.remedy, SETUP)


def _bug(error: Exception, check: str, doing: str, remedy: str) -> Fault:
    log.error("an unexpected error while %s", doing, exc_info=error)
    return Fault(check, f"tokenloom failed while {doing}: {one_line(error)}", remedy, SETUP)
