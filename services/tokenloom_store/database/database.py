"""Runs transactions on threads, so that the event loop never waits for the database."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from tokenloom.internal.reasons import Reason
from tokenloom_store.database import engines, versions
from tokenloom_store.database.location import Postgres, SqliteFile

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_REPEAT_WARNING_SECONDS = 60


class Database:
    """It opens on first use and after any loss. Its methods raise TokenloomError meanwhile."""

    def __init__(self, location: SqliteFile | Postgres, retention_seconds: float) -> None:
        self.location = location
        self.retention_seconds = retention_seconds
        self._engine = engines.create_engine(location)
        self._writing_engine = self._engine.execution_options(**{engines.WRITES: True})
        # SQLite takes one writer at a time, and makes the others poll.
        writers = 1 if isinstance(location, SqliteFile) else engines.CONNECTIONS // 2
        self._writers = ThreadPoolExecutor(writers, "database-write")
        self._readers = ThreadPoolExecutor(engines.CONNECTIONS // 2, "database-read")
        self._opening = threading.Lock()
        self._is_open = False
        self._inode = 0
        self._warned_at: dict[str, float] = {}

    def expiry(self) -> float:
        """When a thing that is finished now expires."""
        return time.time() + self.retention_seconds

    async def read(
        self,
        work: Callable[Concatenate[sa.Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return await asyncio.get_running_loop().run_in_executor(
            self._readers, self._run, self._engine, lambda db: work(db, *args, **kwargs)
        )

    async def write(
        self,
        work: Callable[Concatenate[sa.Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """One transaction. After DATABASE_UNAVAILABLE or a cancellation it may have committed."""
        return await asyncio.get_running_loop().run_in_executor(
            self._writers, self._run, self._writing_engine, lambda db: work(db, *args, **kwargs)
        )

    def _run(self, engine: sa.Engine, work: Callable[[sa.Connection], Result]) -> Result:
        try:
            self._open()
            with engine.begin() as connection:
                return work(connection)
        except sa.exc.IntegrityError:
            raise
        except sa.exc.DataError as error:  # PostgreSQL's text cannot hold a NUL
            raise Reason.INVALID_VALUE.error("a name or an id cannot be stored as text") from error
        except (sa.exc.DBAPIError, OSError) as error:
            cause = getattr(error, "orig", None) or error
            self._warn(" ".join(str(cause).split()))
            raise engines.failure_of(cause) from None

    def _open(self) -> None:
        file = self.location if isinstance(self.location, SqliteFile) else None
        if not self._is_open:
            with self._opening:
                if file:
                    file.create()
                    self._inode = file.path.stat().st_ino
                with self._writing_engine.begin() as connection:
                    versions.upgrade(connection, str(self.location))
                self._is_open = True
        # SQLite would go on writing to a deleted file, and acknowledge what nobody can read again.
        elif file and file.path.stat().st_ino != self._inode:
            raise OSError("the file has been replaced: restart the store")

    def _warn(self, cause: str) -> None:
        now = time.monotonic()
        self._warned_at = {
            text: at for text, at in self._warned_at.items() if now < at + _REPEAT_WARNING_SECONDS
        }
        if cause not in self._warned_at:
            self._warned_at[cause] = now
            log.error("cannot use the database %s: %s", self.location, cause)
