import functools
import os

import pytest

from harness import stored_mesh
from harness.cluster import Cluster
from harness.postgres import Postgres, programs

_BATCH_KEYS = """
keys:
  - {name: ours, key: ours-secret-key-0123}
  - {name: theirs, key: theirs-secret-key-0123}
  - {name: lister, key: lister-secret-key-0123}
  - {name: narrow, key: narrow-secret-key-0123, max_concurrent: 4}
  - {name: thrifty, key: thrifty-secret-key-0123, tokens_per_minute: 600}
  - {name: elsewhere, key: elsewhere-secret-key-0123, models: [other]}
  - {name: leaver, key: leaver-secret-key-0123}
"""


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


def _batch_mesh(folder, database):
    (keys := folder / "keys.yaml").write_text(_BATCH_KEYS)
    with Cluster() as cluster:
        mesh = stored_mesh.start(cluster, database, "--keys-file", keys)
        mesh.keys, mesh.database = keys, str(database)
        mesh.client = functools.cache(lambda name: mesh.gateway.openai(f"{name}-secret-key-0123"))
        yield mesh


@pytest.fixture(scope="session")
def batch_mesh(tmp_path_factory):
    """For files and batches, on SQLite. Its `client` takes the name of a key."""
    folder = tmp_path_factory.mktemp("batches")
    yield from _batch_mesh(folder, folder / "store.sqlite")


@pytest.fixture(scope="session")
def postgres_batch_mesh(tmp_path_factory, postgres):
    yield from _batch_mesh(tmp_path_factory.mktemp("batches"), postgres.new_database())


@pytest.fixture(params=["batch_mesh", pytest.param("postgres_batch_mesh", marks=pytest.mark.slow)])
def either_mesh(request):
    return request.getfixturevalue(request.param)
