"""The Python and grpcurl examples in the docs run as they stand, and the links hold."""

import re
import subprocess
import sys

import pytest

from harness.cluster import ROOT, Cluster
from tests.support.programs import require

PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = "\n".join(path.read_text() for path in PATHS)


@pytest.fixture(scope="module")
def storing_gateway(mesh, tmp_path_factory):
    with Cluster() as cluster:
        cluster.registries.append(mesh.registry)
        store = cluster.store(tmp_path_factory.mktemp("store"))
        yield cluster.gateway("--store", store.address)


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", PAGES, re.DOTALL), ids=len)
def test_python_example(storing_gateway, example, tmp_path):
    program = example.replace("localhost:50051", storing_gateway.grpc_address)
    program = program.replace("localhost:8000", storing_gateway.address).replace("MODEL", "stub")

    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).strip()


@pytest.mark.parametrize(
    "example", re.findall(r"```sh\n(grpcurl.*?)```", PAGES, re.DOTALL), ids=len
)
def test_grpcurl_example(mesh, example):
    require("grpcurl")
    command = example.replace("localhost:50051", mesh.gateway.grpc_address)

    assert b"FINISH_REASON_LENGTH" in subprocess.check_output(["sh", "-ec", command])


def test_every_link_leads_somewhere():
    def anchors(path):
        prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)  # `#` begins comments
        headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PATHS:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")

    assert not broken
