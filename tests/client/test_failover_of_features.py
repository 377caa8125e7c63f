"""A worker dies in the middle of each kind of answer, and nothing changes."""

import json

from tests.support.cluster import eventually
from tests.support.tools import BUSY_ANSWER, TOOLS, saying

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


def by_choice(lines):
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    return sorted(chunks, key=lambda choice: choice["index"])


def test_json_tool_calls_and_several_choices(cluster):
    workers = {w.address: w for w in cluster.workers(1 + len(BODIES), "--step-seconds", 0.01)}
    gateway = cluster.gateway()
    eventually(lambda: len(gateway.workers()) == len(workers))

    for body in BODIES:
        runs = []
        for kill in (False, True):
            with gateway.stream(
                "/v1/chat/completions", body | {"seed": 3, "reasoning_effort": "none"}
            ) as reply:
                lines = reply.iter_lines()
                first = [next(lines) for _ in range(2 * 20)]  # into the first call's arguments
                if kill:
                    workers[reply.headers["x-tokenloom-worker"]].kill()
                runs.append(by_choice([*first, *lines]))
        assert runs[0] == runs[1] and runs[1][-1]["finish_reason"]
    assert gateway.log.count("moving") == len(BODIES)


def test_prompt_logprobs_are_neither_lost_nor_repeated(cluster):
    workers = {w.address: w for w in cluster.workers(2, "--step-seconds", 0.05)}
    client = cluster.client()
    eventually(lambda: len(client.workers()) == 2)
    options = {"max_tokens": 3, "seed": 1, "logprobs": 1, "prompt_logprobs": True}
    expected = client.complete("abc" * 1000, **options).result()
    generation = client.complete("abc" * 1000, **options)
    next(generation)

    workers[generation.accepted.worker_address].kill()

    result = generation.result()
    assert (result.prompt_logprobs, result.logprobs) == (
        expected.prompt_logprobs,
        expected.logprobs,
    )
