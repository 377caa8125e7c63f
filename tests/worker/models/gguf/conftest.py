import tarfile

import pytest

from tests.worker.models.gguf.converted import ARCHIVE
from tokenloom_worker.checkpoint.gguf.file import GgufFile


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Opens a case's file anew, so a test may edit its metadata and its list of tensors."""
    folder = tmp_path_factory.mktemp("converted")
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            (folder / entry.name).write_bytes(archive.extractfile(entry).read())
    return lambda name: GgufFile(folder / f"{name}.gguf")
