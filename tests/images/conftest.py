from contextlib import closing
from types import SimpleNamespace

import pytest

from harness.cluster import TOKENLOOM, Cluster, eventually
from tests.support.pictures import WebServer
from tests.support.upstreams.scripted_upstream import ScriptedUpstream

_SHORT_FETCHES = """
from tokenloom_gateway.dialects.common.images import fetching
fetching.FETCH_SECONDS = 5
"""


@pytest.fixture(scope="session")
def image_mesh(tmp_path_factory):
    """The model "sees" is a scripted server, so a test can look at what arrived there.

    The gateway may fetch from `web`. `other` is not listed, and is also its environment's proxy.
    """
    folder = tmp_path_factory.mktemp("images")
    (folder / "netrc").write_text("default login me password secret\n")
    with Cluster() as cluster:
        web, other = (cluster.enter_context(closing(WebServer())) for _ in range(2))
        engines = {"sees": ScriptedUpstream(), "blind": ScriptedUpstream(owned_by="llamacpp")}
        workers = []
        for name, engine in engines.items():
            cluster.callback(engine.close)
            command = [*TOKENLOOM, "worker", name]
            workers.append(cluster.worker("--upstream", engine.url, command=command))
        store = cluster.store(folder / "store.sqlite")
        cluster.env = {"HTTP_PROXY": f"http://{other.address}", "NO_PROXY": "", "no_proxy": ""}
        cluster.env["NETRC"] = str(folder / "netrc")
        flags = ["--store", store.address, "--image-hosts", web.address]
        gateway = cluster.gateway(*flags, setup=_SHORT_FETCHES)
        eventually(lambda: len(gateway.workers()) == 2)
        yield SimpleNamespace(
            gateway=gateway,
            openai=gateway.openai(),
            anthropic=gateway.anthropic(),
            client=cluster.client(),
            registry=cluster.addresses,
            services=[gateway, store, *workers],
            engine=engines["sees"],
            blind=engines["blind"],
            web=web,
            other=other,
        )


@pytest.fixture
def site(image_mesh):
    usual = image_mesh.engine.reply
    for server in (image_mesh.engine, image_mesh.blind, image_mesh.web):
        server.seen.clear()
    image_mesh.arrived = lambda: image_mesh.engine.seen[-1].body["messages"]
    yield image_mesh
    image_mesh.engine.reply = usual
    assert not image_mesh.other.seen and not image_mesh.blind.seen
