"""A release that cannot resume an outside engine's text never restarts such an answer."""

from contextlib import ExitStack, closing

import openai
import pytest

from harness.cluster import ROOT, TOKENLOOM, eventually
from harness.loads.streams import RawStream
from tests.release.trees import RELEASES, TreeCluster, export, require_commit
from tests.support.upstreams import scripted_engines
from tests.support.upstreams.scripted_engines import ANSWER
from tests.support.upstreams.scripted_upstream import ScriptedUpstream
from tokenloom.v1 import generate_pb2 as pb

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]


def crashing(body):
    return [*scripted_engines.sglang(body)[:2], {"error": "died"}]


@pytest.mark.parametrize("commit", RELEASES)
def test_older_gateways_and_workers_continue_the_text_or_fail(commit, tmp_path):
    require_commit(commit)
    with ExitStack() as stack:
        old = stack.enter_context(TreeCluster(export(commit, tmp_path)))
        new = stack.enter_context(TreeCluster(ROOT))
        old.registries = [new.addresses]
        gateways = {side: side.gateway(healthy=False) for side in (old, new)}
        servers = {}

        def add_worker(side):
            servers[side] = stack.enter_context(closing(ScriptedUpstream(owned_by="sglang")))
            own = ["--upstream", servers[side].url, "--registry", new.addresses, "--port", 0]
            side.start([*TOKENLOOM, "worker", "fruit", *own])
            eventually(lambda: all(len(g.workers()) == len(servers) for g in gateways.values()))

        def assert_breaks(gateway):
            before = sum(len(server.seen) for server in servers.values())
            completions = gateway.openai().chat.completions
            with pytest.raises(openai.APIError, match="cannot be resumed"):
                list(completions.create(model="fruit", messages=HI, stream=True))
            assert sum(len(server.seen) for server in servers.values()) == before + 1

        add_worker(old)
        servers[old].reply = crashing
        assert_breaks(gateways[new])
        add_worker(new)
        servers[new].reply = crashing
        for _ in servers:
            assert_breaks(gateways[old])

        # As a client sends it that has lost another gateway.
        fingerprint = new.client().describe("fruit").model_fingerprint
        delivered = pb.DeliveredText(model_fingerprint=fingerprint, text="Two fruits")
        spec, resume = pb.GenerationSpec(chat={"messages": HI}), pb.Resume(delivered=delivered)
        for server in servers.values():
            server.reply = scripted_engines.sglang
        for gateway in gateways.values():
            with RawStream(gateway.grpc_address) as stream:
                for id_ in (1, 2):  # so that each worker has its turn
                    stream.start(id_, spec, resume=resume)
                    events = stream.until(id_)
                    assert "Two fruits" + "".join(event.delta.text for event in events) == ANSWER
                    assert events[-1].finished.inexact
