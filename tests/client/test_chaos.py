import pytest

from harness.loads import hostile
from harness.loads.chaos import DEATHS, Chaos, make_requests


def stub_chaos(cluster):
    return Chaos(cluster, lambda: cluster.worker("--model", "chaos", "--step-seconds", 0.02))


@pytest.mark.slow
def test_no_stream_fails_or_differs_while_workers_and_registries_die(cluster):
    requests = make_requests(240, 150, seed=1)

    outcome = stub_chaos(cluster).run(requests, 60, seed=1, pause_seconds=0.7, kinds=DEATHS)

    assert (outcome.failed, outcome.different) == ([], [])
    assert len(outcome.faults) == 4 and outcome.moved > 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_nor_beside_a_hostile_caller_and_pauses_of_every_worker(cluster):
    requests, loads = make_requests(120, 40, seed=2), hostile.loads(long_tokens=600)
    kinds = [*DEATHS, "all paused"]  # a starved machine would fail the tests that run beside this

    outcome = stub_chaos(cluster).run(
        requests, 30, seed=2, pause_seconds=1, kinds=kinds, loads=loads
    )

    assert (outcome.failed, outcome.different) == ([], [])
    assert (len(outcome.faults), len(outcome.loads)) == (len(kinds), len(loads))
