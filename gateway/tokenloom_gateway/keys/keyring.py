"""The keys that are valid now: those of --api-keys, and the last good state of --keys-file."""

import asyncio
import logging
import secrets
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from tokenloom_gateway.keys.key import Key, digest_of
from tokenloom_gateway.keys.usage import Usage
from tokenloom_service.process import ServiceError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class Keyring:
    """Raises ServiceError if the file is unusable."""

    def __init__(self, api_keys: Sequence[str], path: str | None) -> None:
        if path is not None and not path.strip():
            raise ServiceError("--keys-file is blank: give the path of a file")
        self.demands_key = bool(api_keys or path)
        self._named: dict[str, Key] = {}  # by digest
        self.usage: dict[str, Usage] = {}  # by name. An entry outlives its key, as streams do
        self._unnamed = {d: Key(caller=f"key:{d[:32]}") for d in map(digest_of, api_keys)}
        # By Key.caller. A caller that has been removed stays, with None.
        self.callers: dict[str, Key | None] = {key.caller: key for key in self._unnamed.values()}
        self._stand_in_secret = secrets.token_hex()
        self._stand_ins: dict[str, str] = {}  # from a digest to a caller
        self._path = path
        if path:
            self._contents = _read(path)
            self._take(self._parse(self._contents))

    def find(self, digest: str) -> Key | None:
        if caller := self._stand_ins.get(digest):
            return self.callers.get(caller)
        return self._named.get(digest) or self._unnamed.get(digest)

    def stand_in_for(self, caller: str) -> str:
        """A secret that works as that caller's current key. It must never leave this process."""
        secret = digest_of(f"{self._stand_in_secret} {caller}")
        self._stand_ins[digest_of(secret)] = caller
        return secret

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Reloads the file whenever it changes, until this task is cancelled."""
        if not self._path:
            return
        previous = self._contents
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            contents = await asyncio.to_thread(_read, self._path)
            # A half-written file can be valid, and lack a limit. So two reads must agree.
            if contents == previous != self._contents:
                self._contents = contents
                try:
                    self._take(await asyncio.to_thread(self._parse, contents))
                except ServiceError as error:
                    log.error("keeping the last good keys: %s", error)
                else:
                    on_change()
                    log.info("reloaded --keys-file %s: %d in all", self._path, len(self._named))
            previous = contents

    def _take(self, named: dict[str, Key]) -> None:
        for key in named.values():
            self.usage.setdefault(key.name, Usage(key)).set_limits(key)
        removed = dict.fromkeys(key.caller for key in self._named.values())
        self.callers = self.callers | removed | {key.caller: key for key in named.values()}
        self._named = named

    def _parse(self, contents: bytes | str) -> dict[str, Key]:
        # Imported here, since the parent of --processes may do without pydantic and PyYAML.
        from tokenloom_gateway.keys.file import parse
        from tokenloom_service.document import DocumentError

        if isinstance(contents, str):
            raise ServiceError(f"--keys-file {self._path}: {contents}")
        try:
            return parse(contents)
        except DocumentError as error:
            raise ServiceError(f"--keys-file {self._path}, {error}") from None
        except Exception as error:  # must not end the gateway, and its text could quote a key
            cause = f"reading it raised {type(error).__name__}"
            raise ServiceError(f"--keys-file {self._path}: {cause}") from None


def _read(path: str) -> bytes | str:
    """The file's bytes, or why they cannot be read. Opens by path, so it follows a new symlink."""
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):  # a pipe could not be read again
            return "it is not a regular file"
        return Path(path).read_bytes()
    except OSError as error:
        return str(error.strerror)
