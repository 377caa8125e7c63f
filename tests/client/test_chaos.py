from tests.support.chaos import Chaos, make_requests


def test_no_stream_fails_or_differs_while_workers_and_registries_die(cluster):
    chaos = Chaos(cluster, lambda: cluster.worker("--model", "chaos", "--step-seconds", 0.02))

    outcome = chaos.run(make_requests(240, 150, seed=1), streams=60, seed=1, pause_seconds=0.7)

    assert (outcome.failed, outcome.different) == ([], [])
    assert len(outcome.faults) == 4 and outcome.moved > 0
