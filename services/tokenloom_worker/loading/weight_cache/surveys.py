"""Remembers each tensor's digest and extremes, for as long as its file has not been touched."""

import time
from pathlib import Path
from typing import NamedTuple

import torch

from tokenloom_worker import progress
from tokenloom_worker.checkpoint.files import Summary, WeightFiles
from tokenloom_worker.loading.weight_cache.store import Store, key_of

_TICK_NS = 20_000_000  # two writes that are closer than this can leave the same times

Survey = dict[str, Summary]


class Stamp(NamedTuple):
    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # unlike the modification time, no program can set this back

    def shows_changes(self, since_ns: int) -> bool:
        """Whether a later write would change the stamp.

        A container image or a bucket may keep only whole seconds, or one time for all of its files.
        """
        is_settled = self.changed_ns < min(since_ns, time.time_ns() - _TICK_NS)
        return is_settled and self.changed_ns % 10**9 != 0


def stamps_of(paths: list[Path]) -> list[Stamp]:
    """Empty if a file has gone."""
    try:
        stats = {str(path.resolve()): path.stat() for path in paths}
    except OSError:
        return []
    return [Stamp(p, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p, s in stats.items()]


class Surveyor:
    def __init__(self, files: WeightFiles, store: Store | None, opened_ns: int) -> None:
        """`opened_ns` is a time before the files' headers were read."""
        self._files, self.stamps = files, stamps_of(files.paths)
        is_trusted = self.stamps and all(stamp.shows_changes(opened_ns) for stamp in self.stamps)
        self._store = store if is_trusted else None
        self._key = key_of("survey", self.stamps) if self._store else ""
        self.known: Survey = {}  # empty until it is remembered or made
        if self._store and (entry := self._store.find(self._key)):
            extremes = entry.tensor(entry.index["extremes"]).clone()
            for (name, digest), pair in zip(entry.index["digests"].items(), extremes, strict=True):
                self.known[name] = Summary(digest, pair)

    def survey(self, threads: int) -> Survey:
        if self.known:
            return self.known
        with progress.reading("checking the weights", sum(stamp.size for stamp in self.stamps)):
            self.known = self._files.survey(threads)
        if self._store and self.known and stamps_of(self._files.paths) == self.stamps:
            extremes = torch.stack([summary.extremes.double() for summary in self.known.values()])
            digests = self.digests
            self._store.fetch(
                self._key, 0, lambda writer: {"digests": digests, "extremes": writer.add(extremes)}
            )
        return self.known

    @property
    def digests(self) -> dict[str, str]:
        return {name: summary.digest for name, summary in self.known.items()}
