"""The catalogue of reasons gives plain strings, and copes with a newer server's reasons."""

import pickle

import pytest
from grpc import StatusCode

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason, Recovery, http_status, recovery
from tokenloom.internal.rpc import failures


def test_an_error_carries_a_plain_string_everywhere():
    raised = [Reason.OVERLOADED.error("full"), failures.invalid("n", "is odd", Reason.INVALID_JSON)]
    copied = [pickle.loads(pickle.dumps(error)) for error in raised]

    assert {type(error.reason) for error in raised + copied} == {str}


@pytest.mark.parametrize(
    ("code", "reason", "status", "expected"),
    [
        (StatusCode.UNAVAILABLE, "on_holiday", 503, Recovery.MOVE),
        (StatusCode.UNAVAILABLE, "upstream_asleep", 503, Recovery.MOVE | Recovery.AVOID_REPLICA),
        (StatusCode.RESOURCE_EXHAUSTED, "out_of_credit", 429, Recovery.FAIL),
        (StatusCode.DATA_LOSS, "bit_rot", 500, Recovery.FAIL),
    ],
)
def test_a_newer_servers_reason_is_judged_by_its_code(code, reason, status, expected):
    error = failures.from_proto(failures.to_proto(TokenloomError(code, reason, "news")))

    assert (error.reason, http_status(error), recovery(error)) == (reason, status, expected)
