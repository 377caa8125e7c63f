"""A worker's limit on the images that its generations hold."""

from unittest.mock import Mock

import pytest

from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.host.admission import ImageLimit


def test_one_caller_fills_it_and_others_still_get_in():
    limit = ImageLimit(100)

    def admit(caller, size_bytes, **more):
        turn = {"role": "user", "images": [{"data": bytes(size_bytes)}]}
        start = pb.Start(caller=caller, spec={"chat": {"messages": [turn]}}, **more)
        limit.check(start)
        limit.hold(start, generation := Mock())
        return generation

    first = admit("greedy", 100)
    with pytest.raises(TokenloomError, match="100 bytes of images") as refusal:
        admit("greedy", 1)
    admit("greedy", 0)
    admit("modest", 40)
    admit("greedy", 10, resume={"token_ids": [1], "accepted": {}})
    (end,) = first.add_end_callback.call_args.args
    end(first)
    admit("greedy", 50)

    assert refusal.value.reason == "overloaded"
