"""A worker dies in the middle of each kind of answer, and nothing changes."""

import json

import pytest

from harness.cluster import eventually
from harness.tools import BUSY_ANSWER, TOOLS, saying

HI = [{"role": "user", "content": "Hi"}]
NUMBERS = {
    "type": "array",
    "items": {"type": "integer", "maximum": 999, "minimum": 0},
    "minItems": 60,
    "maxItems": 60,
}
BODIES = [
    {
        "messages": HI,
        "response_format": {"type": "json_schema", "json_schema": {"schema": NUMBERS}},
    },
    {"messages": saying(BUSY_ANSWER), "tools": TOOLS, "logprobs": True, "top_logprobs": 2},
    {"messages": HI, "n": 3, "max_tokens": 200},
]
STEPS = [20, 70, 20]  # about how many each takes for its first 20 chunks


def by_choice(lines):
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    return sorted(chunks, key=lambda choice: choice["index"])


@pytest.mark.slow
def test_json_tool_calls_and_several_choices(cluster):
    workers = {w.address: w for w in cluster.workers(1 + len(BODIES))}
    gateway = cluster.gateway()
    eventually(lambda: len(gateway.workers()) == len(workers))

    def ask(body):
        body = body | {"seed": 3, "reasoning_effort": "none"}
        return cluster.enter_context(gateway.stream("/v1/chat/completions", body))

    for body, steps in zip(BODIES, STEPS, strict=True):
        undisturbed = by_choice(ask(body).iter_lines())
        with cluster.brake(after=steps):
            reply = ask(body)
            lines = reply.iter_lines()
            first = [next(lines) for _ in range(2 * 20)]  # into the first call's arguments
            workers[reply.headers["x-tokenloom-worker"]].kill()
        moved = by_choice([*first, *lines])
        assert moved == undisturbed and moved[-1]["finish_reason"]
    assert gateway.log.count("moving") == len(BODIES)


@pytest.mark.slow
def test_prompt_logprobs_are_neither_lost_nor_repeated(cluster):
    workers = {w.address: w for w in cluster.workers(2)}
    client = cluster.client()
    eventually(lambda: len(client.workers()) == 2)
    options = {"max_tokens": 3, "seed": 1, "logprobs": 1, "prompt_logprobs": True}
    expected = client.complete("abc" * 1000, **options).result()
    with cluster.brake(after=2, seconds=1):
        generation = client.complete("abc" * 1000, **options)
        next(generation)
        workers[generation.accepted.worker_address].kill()

    result = generation.result()
    assert (result.prompt_logprobs, result.logprobs) == (
        expected.prompt_logprobs,
        expected.logprobs,
    )
