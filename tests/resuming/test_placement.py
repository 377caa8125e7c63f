"""Where a reconnection goes, with no sockets, threads or sleeps."""

from tests.client.fake_mesh import REPLICA_WAIT, FakeMesh, worker
from tokenloom.internal.reasons import Reason
from tokenloom.internal.resuming.hints import hint_for
from tokenloom.v1 import generate_pb2 as pb


def reconnect(mesh, to, key=b"k"):
    hint = hint_for(to, worker(to).models[0])
    return mesh.begin(recall=pb.Recall(key=key, reconnected=True, worker_hint=hint))


def test_it_goes_to_its_worker_or_else_to_one_with_the_same_numerics():
    mesh = FakeMesh(worker("a", fingerprint="newer"), worker("b", numerics="2"), "c", "d")
    keys = [b"%d" % number for number in range(20)]

    assert {reconnect(mesh, "d", key).worker for key in keys} == {"d"}
    assert {reconnect(mesh, "dead", key).worker for key in keys} == {"c", "d"}


def test_it_waits_for_a_full_worker_without_limit():
    caller = reconnect(mesh := FakeMesh("a"), "a")
    for _ in range(2 * REPLICA_WAIT):
        caller.refuse(Reason.OVERLOADED)
        mesh.wait(1)
    caller.accept(5)

    assert caller.kinds == ["accepted", "delta"]


def test_a_callers_own_events_never_reach_a_worker():
    caller = FakeMesh("a").begin(recall=pb.Recall(key=b"k", events=b"junk", event_ends=[4]))

    assert caller.start.recall == pb.Recall(key=b"k")
