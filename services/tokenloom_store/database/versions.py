"""Brings a database to this release's version of the schema."""

from pathlib import Path

import sqlalchemy as sa

from tokenloom_service.process import ServiceError

VERSION_TABLE = "tokenloom_version"  # not Alembic's own name: the database may be shared

_MIGRATIONS = Path(__file__).parent / "migrations"
_POSTGRES_LOCK = int.from_bytes(b"tokenloo")


def known_versions() -> list[str]:
    """Oldest first. A migration's file is named VERSION_what.py."""
    return sorted(path.name.partition("_")[0] for path in _MIGRATIONS.glob("versions/[0-9]*.py"))


def upgrade(connection: sa.Connection, name: str, target: str | None = None) -> None:
    """In the caller's transaction, so a migration that fails changes nothing."""
    if connection.dialect.name == "postgresql":  # replicas start together
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRES_LOCK)))
    known, found = known_versions(), None
    if sa.inspect(connection).has_table(VERSION_TABLE):
        found = connection.scalar(sa.table(VERSION_TABLE, sa.column("version_num")).select())
    if found and found not in known:
        raise ServiceError(
            f"the database {name} has version {found} of the schema, from a newer tokenloom. This "
            f"one reads up to {known[-1]}: upgrade it, or give another --database"
        )
    if found != (target := target or known[-1]):
        from alembic import command, config  # which is slow to import

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        command.upgrade(settings, target)
