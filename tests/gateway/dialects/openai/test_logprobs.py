import json
import math

import pytest

from harness.models.vocabulary import BOS, byte_ids
from harness.tools import saying


def complete(mesh, **body):
    return mesh.gateway.post("/v1/completions", {"seed": 1} | body).json()


def test_chat_logprobs_are_the_same_whole_and_streamed(mesh):
    options = {"model": "stub", "messages": saying("a鲸"), "logprobs": True, "top_logprobs": 3}
    whole = mesh.openai.chat.completions.create(**options).choices[0].logprobs.content
    with mesh.openai.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices[0].logprobs.content

    assert streamed == whole
    assert b"".join(bytes(entry.bytes) for entry in whole) == "a鲸</s>".encode()
    assert [entry.token for entry in whole[:2]] == ["a", "bytes:\\xe9"]
    for entry in whole:
        values = [other.logprob for other in entry.top_logprobs]
        assert (
            len(values) == 3
            and sorted(values, reverse=True) == values
            and values[0] == entry.logprob
        )


def test_logprobs_are_the_models_own_whatever_the_sampling(mesh):
    def first(**options):
        return mesh.client.complete("Hi", max_tokens=1, logprobs=20, **options).result().logprobs[0]

    plain, steered = first(), first(temperature=0.1, logit_bias={40: 100}, regex=".")

    assert plain.top == steered.top and steered.token_id == 40
    assert 0 < sum(math.exp(other.logprob) for other in plain.top) < 1


def test_scoring_an_answer_gives_the_logprobs_that_it_was_sampled_with(mesh):
    written = mesh.client.complete("Hi", max_tokens=300, logprobs=2, seed=1).result()
    ids = [BOS, *byte_ids("Hi"), *written.token_ids]

    scored = mesh.client.complete(ids, max_tokens=0, logprobs=2, prompt_logprobs=True).result()

    assert scored.prompt_logprobs[3:] == written.logprobs
    assert (scored.token_ids, scored.finish_reason) == ([], "length")


def test_a_prompt_that_fills_the_context_is_scored_within_the_window(cluster):
    cluster.workers(1, "--max-running", 1, "--max-model-len", 14_000)

    result = cluster.client().complete([9] * 14_000, max_tokens=0, prompt_logprobs=True).result()

    assert len(result.prompt_logprobs) == 14_000  # in more deltas than a window holds


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo(mesh, max_tokens):
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "regex": "[a-z]+"}
    [choice] = complete(mesh, prompt="é x", **options)["choices"]
    with mesh.gateway.stream("/v1/completions", {"prompt": "é x", "seed": 1} | options) as reply:
        chunks = [json.loads(line[6:])["choices"][0] for line in reply.iter_lines() if "{" in line]

    logprobs = choice["logprobs"]
    assert choice["text"] == "".join(chunk["text"] for chunk in chunks)
    assert choice["text"].startswith("é x") and choice["finish_reason"] == "length"
    assert logprobs["tokens"][:5] == ["<s>", "bytes:\\xc3", "bytes:\\xa9", " ", "x"]
    assert logprobs["text_offset"][:6] == [0, 0, 1, 1, 2, 3][: 5 + bool(max_tokens)]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for key, values in logprobs.items():
        assert [v for chunk in chunks for v in (chunk["logprobs"] or {}).get(key, [])] == values


def test_echo_of_token_ids_and_lists(mesh):
    reply = complete(mesh, prompt=[byte_ids("ab"), byte_ids("c")], echo=True, max_tokens=0, n=2)

    assert [choice["text"] for choice in reply["choices"]] == ["ab", "ab", "c", "c"]
    assert reply["usage"]["total_tokens"] == 3
