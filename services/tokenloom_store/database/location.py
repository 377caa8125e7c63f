"""What --database names. `serve` reads it too, so this module imports no database library."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from tokenloom_service.process import ServiceError
from tokenloom_store.settings import default_file


@dataclass(frozen=True)
class SqliteFile:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def create(self) -> None:
        """Only its owner may read it. SQLite gives its journal the same permissions."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # An existing file is not opened: closing it would drop this process's locks on it.
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        if self.path.is_file() and self.path.stat().st_mode & 0o077:
            self.path.chmod(0o600)


@dataclass(frozen=True)
class Postgres:
    url: str = field(repr=False)  # as libpq reads it

    def __str__(self) -> str:
        """Without the password, which may stand before the host or in the query."""
        parts = urlsplit(f"//{self.url.partition('://')[2].rpartition('@')[2]}")
        return f"postgresql://{parts.netloc}{parts.path}"


def locate(database: str | None) -> SqliteFile | Postgres:
    if not (database := (database or "").strip()):
        return SqliteFile(default_file())
    if not (url := re.fullmatch(r"([a-z0-9]+)(?:\+\w+)?://(.*)", database, re.DOTALL)):
        return _file(database)
    if url[1] in ("postgres", "postgresql"):
        return Postgres(f"postgresql://{url[2]}")
    if url[1] == "sqlite":  # SQLAlchemy's form: three slashes, and a fourth for an absolute path
        return _file(url[2].removeprefix("/"))
    raise ServiceError(f"--database takes a file, a postgresql:// URL or none, not {url[1]}://")


def _file(name: str) -> SqliteFile:
    if name in ("", ":memory:"):
        raise ServiceError("--database needs a file for SQLite. To store nothing, give none")
    path = Path(name).expanduser().absolute()
    is_folder = name.endswith("/") or path.is_dir()
    return SqliteFile(path / default_file().name if is_folder else path)
