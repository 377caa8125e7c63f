import pytest

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.directory import Directory
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.registry_pb2 import STAND_IN_IDLE, WatchResponse, Worker

LOST = Reason.UNREACHABLE.error("gone")


def snapshot(warming=False, from_gateway=False, **report_numbers):
    workers = [
        Worker(id=id_, address=f"{id_}:1", report_number=n) for id_, n in report_numbers.items()
    ]
    return WatchResponse(workers=workers, warming=warming, from_gateway=from_gateway)


def view(directory):
    return {route.worker.id: route.worker.report_number for route in directory.routes}


def test_the_highest_report_wins():
    directory = Directory()
    directory.take_snapshot("r1", snapshot(a=5, b=1))
    directory.take_snapshot("r2", snapshot(a=4, b=2, c=1))

    assert view(directory) == {"a": 5, "b": 2, "c": 1}


def test_a_warming_snapshot_only_adds():
    directory = Directory()
    directory.take_snapshot("r", snapshot(a=1))
    directory.lose("r", LOST)

    directory.take_snapshot("r", snapshot(warming=True, b=1))
    assert view(directory) == {"a": 1, "b": 1}
    directory.take_snapshot("r", snapshot(b=1))
    assert view(directory) == {"b": 1}


def test_a_dead_registry_counts_until_another_is_warm():
    directory = Directory()
    directory.take_snapshot("r1", snapshot(a=1))
    directory.lose("r1", LOST)

    directory.take_snapshot("r2", snapshot(warming=True))
    assert view(directory) == {"a": 1}
    directory.take_snapshot("r2", snapshot())
    assert view(directory) == {}


def test_a_worker_is_dialled_directly_unless_only_a_gateway_knows_it():
    directory = Directory()
    directory.take_snapshot("gateway:1", snapshot(from_gateway=True, a=9, b=1))
    directory.take_snapshot("registry:1", snapshot(a=1))

    assert sorted((route.worker.id, route.address) for route in directory.routes) == [
        ("a", "a:1"),
        ("b", "gateway:1"),
    ]


def serving(id_, *names, **fields):
    model = Model(names=names, model_fingerprint=id_)
    return Worker(id=id_, address=f"{id_}:1", models=[model], **fields)


def outcome(directory, name):
    try:
        return [route.worker.id for route in directory.replicas(name)]
    except TokenloomError as error:
        return error.reason


def test_a_retired_name_is_unknown_for_good_and_a_crashed_one_is_unavailable():
    directory, kept = Directory(), serving("k", "kept")
    workers = [kept, serving("g", "gone"), serving("c", "crashed")]
    directory.take_snapshot("r", WatchResponse(workers=workers))

    leaving = serving("g", "gone", superseded=True)
    directory.take_snapshot("r", WatchResponse(workers=[kept, leaving], retired_names=["gone"]))
    assert [outcome(directory, n) for n in ("gone", "crashed", "")] == [
        *("model_not_found", "no_workers", ["k"])
    ]
    directory.take_snapshot("r", WatchResponse(workers=[kept]))  # the registry has restarted
    assert outcome(directory, "gone") == "model_not_found"
    directory.take_snapshot("stale", WatchResponse(retired_names=["kept"]))
    assert outcome(directory, "kept") == ["k"]


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ([serving("old", "v1", "chat", superseded=True)], ["old"]),
        ([serving("old", "v1", "chat", superseded=True), serving("new", "v2", "chat")], ["new"]),
        ([serving("idle", "chat", stand_in=STAND_IN_IDLE), serving("real", "chat")], ["real"]),
        ([serving("idle", "chat", stand_in=STAND_IN_IDLE), serving("b", "b", "chat")], ["idle"]),
    ],
)
def test_a_name_leads_to_the_workers_that_have_taken_it_over(workers, expected):
    directory = Directory()
    directory.take_snapshot("r", WatchResponse(workers=workers))

    assert outcome(directory, "chat") == expected


def test_a_request_that_names_no_model_meets_no_gap_while_the_only_one_is_renamed():
    directory, old = Directory(), serving("old", "v1", superseded=True)

    for workers, expected in ([old], ["old"]), ([old, serving("new", "v2")], ["new"]):
        directory.take_snapshot("r", WatchResponse(workers=workers, retired_names=["v1"]))
        assert (outcome(directory, ""), outcome(directory, "v1")) == (expected, "model_not_found")
