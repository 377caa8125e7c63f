import string

import pytest

from harness.loads.store_chaos import MODEL, StoreChaos, make_lines, make_requests
from harness.models.vocabulary import byte_ids

LETTERS = dict.fromkeys(byte_ids(string.ascii_letters), 30)  # so that each token is an event


@pytest.mark.slow
def test_nothing_fails_changes_or_doubles_while_every_kind_of_process_dies(
    cluster, postgres, tmp_path
):
    def start_worker():
        return cluster.worker("--model", MODEL)

    chaos = StoreChaos(cluster, start_worker, postgres.new_database(), tmp_path, postgres)
    requests = list(make_requests(30, 60, logit_bias=LETTERS))
    lines = make_lines(20, 20, logit_bias=LETTERS)
    expected = chaos.run(requests, lines, at_once=30)

    with cluster.brake(seconds=0.1):
        got = chaos.run(requests, lines, at_once=30, pause_seconds=1)

    assert got == expected and len(got.lines) == 20
    assert {"worker", "gateway", "store", "database", "connection"} == set(chaos.faults)
