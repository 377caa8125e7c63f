"""Keeps a comparison's outcome on disk, beside the compiled kernels. No failure here stops a start.

A record is a JSON object with `version`, `verdict`, `detail` and `time`, in seconds since 1970.
"""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from tokenloom_worker import resources
from tokenloom_worker.loading.layer_check.outcome import Outcome, Verdict

log = logging.getLogger(__name__)

VERSION = 1  # a record of any other version is taken to be absent


class Record:
    def __init__(self, key: str) -> None:
        self.path = _folder() / f"{key}.json"
        self._opened = time.time()

    def read(self) -> Outcome | None:
        """An UNKNOWN verdict counts only if it was written after this Record was made."""
        try:
            text = self.path.read_text()
            fields, outcome = json.loads(text), Outcome.from_json(text)
            is_fresh = self._opened <= fields["time"] <= time.time()
            if fields["version"] == VERSION and (is_fresh or outcome.verdict != Verdict.UNKNOWN):
                return outcome
        except (OSError, ValueError, LookupError, TypeError) as error:
            log.debug("no usable record in %s: %r", self.path, error)
        return None

    def write(self, outcome: Outcome) -> None:
        """Not atomic: a reader that finds half a record waits for the lock, and reads again."""
        if outcome.verdict == Verdict.UNKNOWN and self.read():  # keep a known verdict
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(outcome.to_json(version=VERSION, time=time.time()))
        except OSError as error:
            log.warning(
                "layers are compared at every start: cannot write to %s (%s). "
                "Set NUMBA_CACHE_DIR to a writable folder with room.",
                self.path,
                error.strerror,
            )

    @contextmanager
    def locked(self, timeout_seconds: float) -> Iterator[None]:
        with ExitStack() as held:
            with suppress(OSError):  # the lock only saves time, and its Timeout is an OSError
                held.enter_context(FileLock(self.path.with_suffix(".lock"), timeout_seconds))
            yield


def _folder() -> Path:
    return resources.cache_folder() / "layer-checks"
