"""How SQLite and PostgreSQL are set up, and what their errors mean."""

import sqlite3
from typing import Any

import sqlalchemy as sa

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom_service.process import ServiceError
from tokenloom_store.database.location import Postgres, SqliteFile

CONNECTIONS = 6
WRITES = "tokenloom_writes"  # an execution option

_SQLITE_PRAGMAS = (
    "auto_vacuum = FULL",  # the file shrinks as things expire
    "journal_mode = WAL",
    "journal_size_limit = 16000000",
    "synchronous = FULL",  # what was acknowledged outlives a power cut
    "secure_delete = ON",
    "foreign_keys = ON",
)
_POSTGRES_DEFAULTS = {
    "application_name": "tokenloom store",
    "connect_timeout": 4,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
_POSTGRES_DISK_FULL = "53100"


def create_engine(location: SqliteFile | Postgres) -> sa.Engine:
    """Connects on first use. Errors leave the statement's values out, which are users' text."""
    options = {"pool_size": CONNECTIONS, "hide_parameters": True}
    if isinstance(location, Postgres):
        return _postgres(location, options)
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(location)), **options)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None  # `begin` below does it, for reads and DDL too
        for pragma in _SQLITE_PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        # A read that later became a write would fail at once if another process wrote meanwhile.
        writes = connection.get_execution_options().get(WRITES)
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _postgres(location: Postgres, options: dict[str, Any]) -> sa.Engine:
    import psycopg

    try:
        parameters = _POSTGRES_DEFAULTS | psycopg.conninfo.conninfo_to_dict(location.url)
    except psycopg.Error:  # its message can quote the password
        raise ServiceError(
            "--database is not a valid postgresql:// URL. In a password, write % as %25, @ as "
            "%40, / as %2F and a space as %20"
        ) from None

    def connect() -> Any:
        connection = psycopg.connect(**parameters)  # type: ignore[arg-type]
        # A replica that freezes must not keep its locks from the one that takes its work over.
        connection.execute("SET idle_in_transaction_session_timeout = '10s'")
        connection.commit()
        return connection

    return sa.create_engine("postgresql+psycopg://", creator=connect, **options)


def failure_of(error: BaseException) -> TokenloomError:
    """For callers, who are not told the database's address. `error` is the driver's."""
    code = getattr(error, "sqlite_errorcode", None)
    if code == sqlite3.SQLITE_FULL or getattr(error, "sqlstate", "") == _POSTGRES_DISK_FULL:
        return Reason.STORAGE_FULL.error("the store's disk is full")
    # A quota or a limit on file size is only an I/O error to SQLite.
    if code in (sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE):
        return Reason.STORAGE_FULL.error("the store cannot write: its disk is full or faulty")
    cause = f": {error}" if code else ", and the store's log says why"
    return Reason.DATABASE_UNAVAILABLE.error(f"the store cannot use its database{cause}")
