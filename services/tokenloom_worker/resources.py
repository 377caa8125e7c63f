"""How much of the machine this process may use, container limits included."""

import ctypes
import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

GIB = 2**30

# Limit, usage, the two parts of the file cache, and how much of it is mapped: cgroup v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file", "file_mapped")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file", "total_mapped_file"),
    ),
)
# A line of /proc/PID/maps for an entry of the weight cache: its addresses, then device and inode.
_MAPPED_WEIGHTS = re.compile(r"^(\w+)-(\w+) r--s \w+ (\S+ \d+) .*/\w{32}\.(?:entry|partial)", re.M)


def cache_folder() -> Path:
    """Where a worker keeps what it need not compute again, beside the compiled kernels."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache / "tokenloom")


def available_memory_bytes(root: Path = Path("/")) -> int:
    """Linux counts every mapped file as available. Workers' mapped weights are not."""
    room = [psutil.virtual_memory().available - _mapped_weight_bytes(root, "[0-9]*")]
    # Their pages may be charged to another container, but become ours once that has gone.
    own = _mapped_weight_bytes(root, "self")
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, keys in _MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit[0].isdigit():
                inactive, active, mapped = _fields(group / "memory.stat", *keys)
                reclaimable = max(0, inactive + active - mapped) - max(0, own - mapped)
                room.append(int(limit[0]) - int(usage[0]) + reclaimable)
    return max(0, min(room))


def bytes_read() -> int:
    """By this process, so far. Only Linux tells."""
    return _fields(Path("/proc/self/io"), "rchar:")[0]


def available_cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on one adds no arithmetic or memory bandwidth."""
    cores = [psutil.cpu_count(logical=False) or psutil.cpu_count() or 1]
    if hasattr(psutil.Process, "cpu_affinity"):
        cores.append(len(psutil.Process().cpu_affinity()))
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(cores)


def own_mapping(size: int) -> mmap.mmap:
    """Zeros that return to the system when they are freed. The heap would keep the hole."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and only if built so
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def return_freed_memory() -> None:
    """glibc would keep the holes that repacked weights leave in its heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _mapped_weight_bytes(root: Path, processes: str) -> int:
    """An entry counts once, however many of these processes have it mapped."""
    sizes = {
        file: int(end, 16) - int(start, 16)
        for process in (root / "proc").glob(processes)
        for start, end, file in _MAPPED_WEIGHTS.findall(_read(process / "maps"))
    }
    return sum(sizes.values())


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, any of which can hold the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _fields(path: Path, *keys: str) -> list[int]:
    """The number after each key, or 0."""
    words = _words(path)
    return [int(words[words.index(key) + 1]) if key in words else 0 for key in keys]


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
