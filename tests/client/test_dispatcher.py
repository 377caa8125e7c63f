"""Placement and failover, with no sockets, threads or sleeps."""

import random

import pytest

from tests.client.fake_mesh import REPLICA_WAIT, SEED, FakeMesh, worker
from tokenloom.internal.mesh.dispatch.links import SILENCE_SECONDS
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_BATCH_INVARIANT
from tokenloom.v1.registry_pb2 import STAND_IN_IDLE


def running(*workers):
    """A mesh, and a generation that has had two tokens from the first worker."""
    mesh = FakeMesh(*workers)
    caller = mesh.begin()
    caller.accept(5, 6)
    return mesh, caller


def test_generations_spread_over_workers_and_share_their_links():
    mesh = FakeMesh("a", "b")
    callers = [mesh.begin() for _ in range(4)]
    assert [caller.worker for caller in callers] == ["a", "b", "a", "b"]

    callers[1].tell(finished=pb.Finished())

    assert mesh.begin().worker == "b"
    assert len(mesh.links) == 2


def test_a_new_client_waits_for_the_whole_list_of_workers_but_not_for_long():
    mesh = FakeMesh()
    served, unknown = mesh.begin(), mesh.begin("other")

    mesh.list("a", warming=True)
    mesh.wait(4.5)
    assert served.worker == "a" and not unknown.events

    mesh.wait(1)
    assert unknown.failure == "model_not_found"


def test_a_cancelled_generation_ends_once_and_its_late_events_are_dropped():
    mesh, caller = running("a")
    link = caller.link

    for _ in range(2):
        mesh.dispatcher.fail(caller.call, failures.cancelled())
    link.say(events=[pb.Event(id=caller.call.id, delta=pb.Delta(token_ids=[7]))])

    assert caller.kinds == ["accepted", "delta", "failed"]
    assert len(link.commands("cancel")) == 1 and link.idle


def test_a_replica_resumes_from_the_delivered_tokens_credit_and_updates():
    mesh, caller = running("a", "b")
    update = pb.Update(parameters=pb.Parameters(temperature=0.5))
    mesh.dispatcher.grant(caller.call, 10)
    mesh.dispatcher.update(caller.call, update)

    caller.link.die()

    assert caller.worker == "b" and caller.link.commands("update") == [update]
    assert (caller.start.resume.token_ids, caller.start.window) == ([5, 6], 16 - 2 + 10)
    caller.accept(7)
    caller.tell(finished=pb.Finished())
    assert caller.kinds == ["accepted", "delta", "delta", "finished"]
    assert not caller.events[-1].finished.inexact


def test_a_resume_prefers_equal_numerics_and_never_takes_other_weights():
    mesh, caller = running("a", worker("x", fingerprint="other"), worker("n", numerics="2"), "b")

    caller.link.die()
    assert caller.worker == "b"
    caller.link.die()
    assert caller.worker == "n"

    caller.accept()
    caller.tell(finished=pb.Finished())
    assert caller.events[-1].finished.inexact
    assert "x" not in [link.endpoint for link in mesh.links]


def test_text_without_token_ids_is_not_resumed():
    _, caller = running("a", "b")
    caller.tell(delta=pb.Delta(text="from an outside engine"))

    caller.link.die()

    assert caller.failure == "stream_broken"


@pytest.mark.parametrize("replica_appears", [True, False])
def test_a_generation_that_lost_its_worker_waits_for_a_replica(replica_appears):
    mesh, caller = running("a")
    caller.link.die()
    mesh.list()

    mesh.wait(REPLICA_WAIT - 0.2)
    assert not caller.worker and not caller.failure
    assert mesh.begin().failure == "no_workers"  # a new generation does not wait
    if replica_appears:
        mesh.list("b")
    mesh.wait(0.4)

    assert (caller.worker, caller.failure) == (
        ("b", "") if replica_appears else (None, "worker_lost")
    )


@pytest.mark.parametrize(
    ("reason", "moves"),
    [
        (Reason.OVERLOADED, True),
        (Reason.DRAINING, True),
        (Reason.UNSUPPORTED_PARAMETER, True),
        (Reason.ENGINE_CRASHED, True),
        (Reason.CONTEXT_LENGTH_EXCEEDED, False),
        (Reason.MODEL_FAILED, False),
    ],
)
def test_a_failure_moves_a_generation_only_if_a_replica_may_do_better(reason, moves):
    caller = FakeMesh("a", "b").begin()

    caller.refuse(reason)

    assert (caller.worker, caller.failure) == (("b", "") if moves else (None, reason))


@pytest.mark.parametrize(("code", "then"), [(pb.CODE_UNAVAILABLE, "b"), (pb.CODE_INTERNAL, None)])
def test_a_newer_releases_reason_is_judged_by_its_code(code, then):
    caller = FakeMesh("a", "b").begin()

    caller.tell(failed=pb.Failed(code=code, reason="not_yet_invented"))

    assert caller.worker == then


@pytest.mark.parametrize(("reason", "then"), [(Reason.DRAINING, "g2"), (Reason.OVERLOADED, None)])
def test_a_gateway_is_left_only_if_it_is_leaving(reason, then):
    mesh = FakeMesh()
    for gateway in ("g1", "g2"):
        mesh.list("a", source=gateway, from_gateway=True)
    caller = mesh.begin()

    caller.refuse(reason)

    assert caller.worker == then


@pytest.mark.parametrize("order", [1, -1])
def test_a_full_workers_refusal_outranks_anothers_unsupported(order):
    caller = FakeMesh("a", "b").begin()

    for reason in [Reason.OVERLOADED, Reason.UNSUPPORTED_PARAMETER][::order]:
        caller.refuse(reason)

    assert caller.kinds == ["failed"] and caller.failure == "overloaded"


def test_a_generation_pushed_out_of_a_queue_begins_again_under_its_seed():
    caller = FakeMesh("a", "b").begin()
    caller.accept()

    caller.refuse(Reason.OVERLOADED)

    assert caller.worker == "b" and not caller.start.HasField("resume")
    assert caller.start.spec.parameters.seed == SEED


def test_a_resume_passes_over_an_older_replica_that_cannot_compile_its_schema():
    mesh, caller = running("a", "b", "c")
    caller.link.die()
    older = caller.worker
    refusal = failures.to_proto(failures.invalid("json_schema", "cannot be enforced: not"))

    caller.tell(failed=refusal)
    (fresh := mesh.begin()).tell(failed=refusal)

    assert {older, caller.worker} == {"b", "c"} and "failed" not in caller.kinds
    assert fresh.failure == "invalid_value"


def test_a_resume_outwaits_a_full_replica():
    mesh, caller = running("a", "b")
    caller.link.die()
    mesh.list("b")

    for _ in range(2 * REPLICA_WAIT * 10):
        caller.refuse(Reason.OVERLOADED)
        mesh.wait(0.1)

    assert caller.worker == "b" and caller.start.resume.token_ids == [5, 6]


def test_a_stream_goes_back_to_a_worker_whose_upstream_failed_it_long_ago():
    _, caller = running("a", "b")

    for token, next_worker in enumerate("baba"):
        caller.refuse(Reason.UPSTREAM_FAILED)
        assert caller.worker == next_worker
        caller.accept(token)

    assert list(caller.call.history.token_ids) == [5, 6, 0, 1, 2, 3]


def test_an_upstream_that_keeps_failing_a_stream_is_given_three_more_tries():
    mesh, caller = running("a")

    caller.refuse(Reason.UPSTREAM_FAILED)
    for _ in range(3):
        assert not caller.worker
        while not (caller.worker or caller.failure):
            mesh.wait(0.1)
        caller.accept()
        caller.refuse(Reason.UPSTREAM_FAILED)

    assert caller.failure == "upstream_failed"


def offer_hand_over(caller):
    leaving = caller.link
    leaving.say(go_away=pb.GoAway(reason="draining"))
    caller.tell(handoff=pb.Handoff())
    return lambda: [answer.decision for answer in leaving.commands("handoff_answer")]


def test_a_hand_over_waits_until_the_replica_has_answered():
    mesh, caller = running("a", "b")

    decisions = offer_hand_over(caller)
    assert caller.worker == "a" and not decisions()
    mesh.links[-1].say()

    assert decisions() == [pb.HANDOFF_DECISION_RESUME_ELSEWHERE]
    assert caller.worker == "b" and caller.start.resume.token_ids == [5, 6]


@pytest.mark.parametrize(
    ("numerics", "context", "writer"), [("1", 100, "b"), ("2", 100, "a"), ("1", 10, "a")]
)
def test_a_superseded_worker_keeps_a_stream_that_a_move_would_change(numerics, context, writer):
    mesh, caller = running("a")
    old, new = worker("a"), worker("b", numerics=numerics)
    old.superseded, new.models[0].context_length = True, context
    new.models[0].capabilities.append(CAPABILITY_BATCH_INVARIANT)
    mesh.list(old, new)

    offer_hand_over(caller)
    mesh.wait(0.1)

    assert caller.worker == writer


def test_a_stand_in_holds_a_resume_and_may_let_it_go_before_its_workers_are_listed():
    mesh, resumed = running("a")
    stand_in = worker("idle", fingerprint="unknown")
    stand_in.stand_in = STAND_IN_IDLE
    mesh.list(stand_in)
    resumed.link.die()
    fresh = mesh.begin()
    mesh.wait(2 * REPLICA_WAIT)
    assert resumed.worker == fresh.worker == "idle"

    for caller in (resumed, fresh):
        caller.refuse(Reason.DRAINING)
    mesh.list(stand_in, "b")

    assert resumed.worker == fresh.worker == "b" and resumed.start.resume.token_ids == [5, 6]


def test_with_no_replica_a_leaving_worker_finishes_the_generation():
    mesh, caller = running("a")

    decisions = offer_hand_over(caller)

    assert decisions() == [pb.HANDOFF_DECISION_FINISH_HERE] and caller.worker == "a"
    assert mesh.begin().failure == "draining"


def test_a_silent_worker_is_left_and_gets_work_again_when_it_wakes():
    mesh, caller = running("a", "b")
    silent = caller.link
    mesh.frozen = {"a"}

    mesh.wait(SILENCE_SECONDS)
    assert caller.worker == "a"
    mesh.wait(0.1)
    assert caller.worker == mesh.begin().worker == "b" and silent.commands("cancel")

    mesh.frozen = set()
    mesh.wait(0.1)
    assert mesh.begin().worker == "a"


def test_a_lone_silent_worker_keeps_its_generations_until_the_wait_is_over():
    mesh, caller = running("a")
    link = caller.link

    for _ in range(2):  # each pause has the whole wait
        mesh.frozen = {"a"}
        mesh.wait(SILENCE_SECONDS + REPLICA_WAIT - 1)
        caller.tell(delta=pb.Delta(token_ids=[7]))
    assert caller.link is link and len(link.sent) == 1

    mesh.wait(SILENCE_SECONDS + REPLICA_WAIT + 0.2)
    assert caller.failure == "worker_lost"


@pytest.mark.parametrize("arrives_after", [0, 1, 2, 3, 4])
def test_a_new_request_outwaits_a_worker_that_woke_too_briefly_to_answer_a_probe(arrives_after):
    mesh, caller = running("a")
    mesh.frozen = {"a"}
    mesh.wait(SILENCE_SECONDS + 2)
    caller.tell(finished=pb.Finished())

    mesh.wait(arrives_after)
    later = mesh.begin()
    mesh.wait(5)

    assert not later.failure and later.worker == "a"


def test_a_pause_of_the_client_is_not_blamed_on_the_worker():
    mesh, caller = running("a", "b")

    mesh.now += 60
    mesh.dispatcher.tick()

    assert caller.worker == "a"


@pytest.mark.parametrize("replica", [True, False])
def test_a_deadline_holds_across_a_move_and_while_waiting(replica):
    mesh = FakeMesh("a")
    caller = mesh.begin(timeout={"seconds": 5})
    caller.accept(5)
    mesh.wait(2)

    caller.link.die()
    mesh.list(*["b"] * replica)
    if replica:
        assert caller.start.timeout.ToMilliseconds() == pytest.approx(3000, abs=1)
    mesh.wait(2.9)
    assert not caller.failure

    mesh.wait(0.2)
    assert caller.failure == "deadline_exceeded"
    assert bool(mesh.links[-1].commands("cancel")) == replica


def crash(mesh, caller, token_ids=()):
    """The worker accepts the generation and dies, and a new worker replaces it."""
    caller.accept(*token_ids)
    caller.link.die()
    mesh.list(f"new {len(mesh.links)}")
    mesh.wait(2)


@pytest.mark.parametrize(("token_ids", "failure"), [((), "kills_workers"), ((5,), "")])
def test_a_request_is_given_up_after_three_crashes_without_a_token(token_ids, failure):
    mesh = FakeMesh("a")
    caller = mesh.begin()

    for _ in range(3):
        assert not caller.failure
        crash(mesh, caller, token_ids)

    assert caller.failure == failure


def test_workers_that_never_answered_count_against_no_request():
    caller = FakeMesh(*"abcde").begin()

    for _ in range(4):
        caller.link.die()

    assert caller.worker == "e"


def test_a_request_that_freezes_workers_is_blamed_when_they_die():
    mesh = FakeMesh(*"abcd")
    caller = mesh.begin()

    for _ in range(3):
        caller.accept()
        frozen = caller.link
        mesh.frozen.add(frozen.endpoint)
        mesh.wait(SILENCE_SECONDS + 0.1)
        assert caller.link is not frozen and not caller.failure
        frozen.die()

    assert caller.failure == "kills_workers"


def test_a_batch_that_crashed_twice_is_scattered(monkeypatch):
    monkeypatch.setattr(random, "randint", random.Random(0).randint)
    mesh = FakeMesh("a")
    callers = [mesh.begin() for _ in range(8)]
    for replacement in "bc":
        callers[0].link.say()
        callers[0].link.die()
        mesh.list(replacement)

    placed = []
    for _ in range(16):
        placed.append(sum(caller.worker == "c" for caller in callers))
        mesh.wait(0.1)

    assert len(set(placed)) > 3 and placed[-1] == 8
