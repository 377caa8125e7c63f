"""What tokenizing and grammars may cost a worker."""

import json
import re
from pathlib import Path

import pytest

from harness.cluster import Cluster, eventually
from harness.loads.streams import RawStream, tokens_of
from harness.tools import call, saying
from tokenloom import TokenloomError
from tokenloom.internal import requests
from tokenloom.v1 import generate_pb2 as pb

MIB = 2**20


@pytest.fixture(scope="module")
def site():
    with Cluster() as cluster:
        (cluster.only_worker,) = cluster.workers(1, "--max-model-len", 2**18, "--blocks", 2**14)
        cluster.direct = cluster.client()
        eventually(cluster.direct.workers)
        yield cluster


def memory(service, field):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024


def test_megabytes_of_text_take_memory_of_their_own_order(site):
    text, before = "red green 鲸 " * (MIB // 5), memory(site.only_worker, "VmRSS")

    ids = site.direct.tokenize(text)
    with pytest.raises(TokenloomError, match="too long: at least") as refusal:
        site.direct.complete(text[: 2 * MIB])

    assert site.direct.detokenize(ids[1:]) == text
    assert refusal.value.reason == "context_length_exceeded"
    assert memory(site.only_worker, "VmHWM") - before < 200 * 10**6


def past_call(arguments):
    return [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]


@pytest.mark.parametrize(
    ("messages", "limit"),
    [
        ([{"role": "user", "content": "<s>" * 70_000}], "65536 control tokens"),
        (past_call("[" + "[]," * 300_000 + "[]]"), "524288 commas and brackets"),
    ],
    ids=["control tokens", "values"],
)
def test_a_chat_past_a_limit_is_told_which(site, messages, limit):
    with pytest.raises(TokenloomError, match=limit):
        site.direct.tokenize(messages)


def test_a_replica_takes_the_first_workers_loosening(site):
    """Without it, a schema that ran out of time on one worker could be enforced by the next."""
    look_ahead = {"properties": {"a": {"type": "string", "pattern": "(?=x)x"}}}
    plain = {"properties": {"a": {"const": "fits"}}, "required": ["a"]}
    tools = [{"name": "odd", "parameters": look_ahead}, {"name": "plain", "parameters": plain}]
    options = {"tools": tools, "tool_choice": "required", "seed": 1, "reasoning_effort": "none"}
    start = requests.chat_start(saying(call("plain", b=1)), options)

    with RawStream(site.only_worker.address) as stream:
        stream.start(1, start.spec)
        first = stream.until(1)
        accepted = first[0].accepted
        assert accepted.tool_loosening == [1, 0]
        accepted.tool_loosening[1] = 2
        stream.start(
            2, start.spec, resume=pb.Resume(accepted=accepted, token_ids=tokens_of(first)[:5])
        )
        second = stream.until(2)

    def arguments(events):
        return json.loads("".join(c.arguments for e in events for c in e.delta.tool_calls))

    assert (arguments(first), arguments(second)) == ({"a": "fits"}, {"b": 1})
