"""`tokenloom drain`, of a worker whose streams no replica can take."""

import signal

import pytest

from harness.cluster import TOKENLOOM, eventually
from tests.support.serving import Serve
from tokenloom import TokenloomError

OPTIONS = {"seed": 1, "max_tokens": 300, "ignore_eos": True}


@pytest.mark.slow
def test_old_weights_finish_their_stream_until_sigterm_starts_the_grace_period(cluster):
    (old,), client = cluster.workers(1, "--weights", "old", "--grace-period", 0), cluster.client()
    expected = client.complete("Hi", **OPTIONS).result()
    # Nobody reads it yet, so it cannot end.
    stream = client.complete("Hi", request_id="long", **OPTIONS)
    (new,) = cluster.workers(1, "--weights", "new", "--grace-period", 0)

    drain = cluster.start([*TOKENLOOM, "drain", old.address])
    drain.logged(r"waiting for 1 generation that no replica has taken: request long at \d+ tokens")

    assert client.describe("stub").model_fingerprint == "new"
    assert stream.result() == expected and not stream.moves
    assert (drain.wait(), old.wait()) == (0, 0) and "has left" in drain.log
    assert "restarting" not in drain.log

    stream = cluster.client(replica_wait=0).complete("Hi", **OPTIONS)
    drain = cluster.start([*TOKENLOOM, "drain", "stub", "--registry", cluster.addresses])
    drain.logged("is draining 1 generation")
    new.signal(signal.SIGTERM)
    assert new.wait() == 0
    with pytest.raises(TokenloomError):
        stream.result()


@pytest.mark.slow
def test_serve_replaces_a_drained_worker_while_its_stream_goes_on(cluster, engine, tmp_path):
    serve = Serve.start(cluster, tmp_path, [engine.entry("a:1b", "v1")], grace_period=0)
    before = serve.listed("a:1b", "id")
    stream = cluster.client(serve.grpc_address).chat("Wait")
    next(stream)

    drain = cluster.start([*TOKENLOOM, "drain", "a:1b", "--wait", "--registry", serve.registry])

    drain.logged("`tokenloom serve` is restarting it")
    eventually(lambda: sorted(serve.listed("a:1b")) == ["draining", "ready"])
    assert serve.says("a:1b") == "v1"
    engine.release.set()
    assert stream.result().text == "v1 to the end"
    assert drain.wait() == 0 and "has taken its place" in drain.log
    eventually(lambda: len(serve.children()) == len(serve.workers()) == 1)
    assert serve.listed("a:1b", "id") != before
    assert "with a:1b" in serve.drain("b").stderr
