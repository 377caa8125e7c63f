import os

import pytest

from harness.postgres import Postgres, programs


@pytest.fixture(scope="session")
def postgres():
    if not programs() and not os.environ.get("CI"):
        pytest.skip("needs PostgreSQL's server programs")
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request, tmp_path):
    """An empty one, as --database takes it."""
    if request.param == "sqlite":
        return str(tmp_path / "data" / "store.sqlite")
    return request.getfixturevalue("postgres").new_database()
