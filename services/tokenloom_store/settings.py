"""The store's options. This module stays light, for `--help`."""

import os
from dataclasses import dataclass
from pathlib import Path

from tokenloom.internal.rpc.security import clean_token
from tokenloom_service.durations import parse_seconds
from tokenloom_service.process import ServiceError
from tokenloom_service.rpc.authentication import Authenticator
from tokenloom_service.settings import (
    Group,
    MeshServer,
    StoreAccess,
    option,
    port_option,
    registry_option,
)

NO_DATABASE = "none"


@dataclass(frozen=True, kw_only=True)
class StoreSettings(MeshServer, StoreAccess):
    registry: str = registry_option()
    port: int = port_option(21003, "The gRPC port.", "STORE")
    database: str | None = option(
        None,
        "Where responses, files and batches are stored: a SQLite file, a postgresql:// URL, or "
        "none. Default: ~/.local/share/tokenloom/store.sqlite",
        secret=True,
        metavar="FILE|URL",
        group=Group.STORAGE,
    )
    retention: str = option(
        "7d",
        "How long stored things are kept, such as 30m, 12h or 90d.",
        metavar="TIME",
        group=Group.STORAGE,
    )

    @property
    def stores_nothing(self) -> bool:
        return (self.database or "").strip().lower() == NO_DATABASE

    def retention_seconds(self) -> float:
        # A bare number is refused: taking days for seconds would destroy data.
        if (seconds := parse_seconds(self.retention) or 0) < 1:
            problem = "must be a second or more, with its unit, such as 30m, 12h or 7d"
            raise ServiceError(f"--retention {problem}, not {self.retention!r}")
        return seconds

    def authenticator(self) -> Authenticator:
        mesh = super().authenticator()
        if not self.store_token:
            return mesh
        try:
            tokens = [clean_token(self.store_token)]
        except ValueError as error:
            raise ServiceError(f"--store-token: {error}") from error
        return Authenticator(tokens, tls=mesh.tls, mutual_tls=mesh.mutual_tls)


def default_file() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return data / "tokenloom" / "store.sqlite"
