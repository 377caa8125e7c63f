"""--database, --retention and the schema's versions."""

import asyncio

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tokenloom_service.process import ServiceError
from tokenloom_store.database import engines, tables, versions
from tokenloom_store.database.database import Database
from tokenloom_store.database.location import SqliteFile, locate
from tokenloom_store.settings import StoreSettings


@pytest.fixture
def engine(database):
    if isinstance(location := locate(database), SqliteFile):
        location.create()
    yield (engine := engines.create_engine(location))
    engine.dispose()


def read(database, query):
    return asyncio.run(Database(locate(database), 60).read(lambda db: db.execute(query).all()))


def test_the_migrations_give_the_tables_and_keep_the_first_versions_rows(database, engine):
    row = {"id": "r", "owner": "", "created_at": 1, "reply": b"{}", "request": b"\xff\0"}
    with engine.begin() as connection:
        versions.upgrade(connection, "it", versions.known_versions()[0])
        connection.execute(tables.responses.insert(), row)

    assert read(database, sa.select(*tables.responses.c[*row])) == [tuple(row.values())]
    with engine.connect() as connection:
        options = {"version_table": versions.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.METADATA) == []


def test_a_newer_schema_is_refused(database, engine):
    with engine.begin() as connection:
        versions.upgrade(connection, "it")
        connection.execute(sa.text(f"UPDATE {versions.VERSION_TABLE} SET version_num = '9999'"))

    with pytest.raises(ServiceError, match=r"version 9999 .* a newer tokenloom"):
        read(database, sa.select(1))


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("/data/a b?.db", "/data/a b?.db"),
        ("sqlite:////data/a.db", "/data/a.db"),
        (" /data/ ", "/data/store.sqlite"),
        ("postgres://me:secret@db:5432/app?sslmode=require", "postgresql://db:5432/app"),
        ("postgresql+psycopg2://db/app?password=secret", "postgresql://db/app"),
    ],
)
def test_a_location_is_shown_without_its_password(given, shown):
    assert str(locate(given)) == shown


@pytest.mark.parametrize("given", ["mysql://me:secret@db", ":memory:", "postgres://me:secret%@db"])
def test_a_bad_location_is_refused_without_its_password(given):
    with pytest.raises(ServiceError, match="--database") as refusal:
        engines.create_engine(locate(given))

    assert "secret" not in str(refusal.value)


def test_a_retention_needs_its_unit():
    def seconds(text):
        return StoreSettings(retention=text).retention_seconds()

    assert [seconds(text) for text in ("90s", "1.5h", "7 Days")] == [90, 5400, 604_800]
    for text in ("30", "0d", "1 month", "-1d"):
        with pytest.raises(ServiceError, match="with its unit"):
            seconds(text)
