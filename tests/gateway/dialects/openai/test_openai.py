"""The OpenAI routes, through the official client."""

import json

import openai
import pytest

from harness.models.vocabulary import END_OF_TURN, ID, byte_ids
from harness.stub_worker import script

HI = [{"role": "user", "content": "Hi"}]


def saying(*tokens):
    return script([ID.get(token, token) for token in tokens])


def chat(mesh, messages=HI, **fields):
    fields = {"model": "stub", "max_tokens": 12, "seed": 1} | fields
    return mesh.openai.chat.completions.create(messages=messages, **fields)


def complete(mesh, prompt="Hi", **fields):
    return mesh.openai.completions.create(model="stub", prompt=prompt, **({"seed": 1} | fields))


def sse_lines(mesh, path, body):
    with mesh.gateway.stream(path, body) as response:
        return [line for line in response.iter_lines() if line]


def test_models(mesh):
    assert [model.id for model in mesh.openai.models.list()] == ["test/stub", "stub"]
    assert mesh.openai.models.retrieve("test/stub").max_model_len == 4096
    able = {*mesh.openai.models.retrieve("stub").capabilities}
    assert {"chat", "completion", "tools", "rerank"} <= able and "images" not in able
    assert mesh.gateway.get("/v1/models/test/stub").json()["id"] == "test/stub"
    with pytest.raises(openai.NotFoundError, match="test/stub"):
        mesh.openai.models.retrieve("gpt-4")


def test_a_stream_adds_up_to_the_whole_answer(mesh):
    whole = chat(mesh, max_tokens=300)
    chunks = list(chat(mesh, max_tokens=300, stream=True))

    assert chunks[0].choices[0].delta.role == "assistant"
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert not any(chunk.usage for chunk in chunks)
    assert whole.usage.completion_tokens == 300
    assert whole.usage.prompt_tokens == len(mesh.client.tokenize(HI))


def test_usage_comes_last_and_only_when_asked_for(mesh):
    body = {"messages": HI, "max_tokens": 3, "stream_options": {"include_usage": True}}
    *_, usage, done = sse_lines(mesh, "/v1/chat/completions", body)
    usage = json.loads(usage.removeprefix("data: "))

    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 3)
    assert done == "data: [DONE]"


@pytest.mark.parametrize(
    ("prompt", "fields", "text", "reason"),
    [
        (saying("▁green", "▁blue"), {}, " green blue", "stop"),
        (saying("go", END_OF_TURN, "go"), {}, "go", "stop"),
        (
            saying("go", END_OF_TURN, "go"),
            {"max_tokens": 5, "extra_body": {"ignore_eos": True}},
            "gogo",
            "length",
        ),
        (saying("go", "▁HA", "LT"), {"stop": "HALT"}, "go ", "stop"),
        (saying("go", "▁HA"), {"stop": ["HALT"]}, "go HA", "stop"),
        (saying("go", "HA"), {"extra_body": {"stop_token_ids": [ID["HA"]]}}, "go", "stop"),
        (saying("go", "go"), {"max_tokens": 1}, "go", "length"),
        (script(byte_ids("鲸🦊\u2028\x85")), {}, "鲸🦊\u2028\x85", "stop"),
        (script(byte_ids("鲸🦊")), {"max_tokens": 4}, "鲸\ufffd", "length"),
        ("Hi", {"max_tokens": 2, "logit_bias": {str(ID["go"]): 100}}, "gogo", "length"),
    ],
)
def test_text_and_finish_reason(mesh, prompt, fields, text, reason):
    whole = complete(mesh, prompt, **fields).choices[0]
    # The client's own type for these chunks wrongly forbids a null finish_reason.
    lenient = mesh.gateway.openai(strict=False)
    chunks = lenient.completions.create(model="stub", prompt=prompt, stream=True, **fields)
    pieces = [chunk.choices[0] for chunk in chunks]

    assert (whole.text, whole.finish_reason) == (text, reason)
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [reason]


def test_line_separators_are_escaped_in_events(mesh):
    lines = sse_lines(mesh, "/v1/completions", {"prompt": script(byte_ids("\u2028\x85"))})

    assert all(line.isascii() and line.startswith("data: ") for line in lines)


def test_min_tokens_holds_the_end_off(mesh):
    reply = complete(mesh, saying("go"), extra_body={"min_tokens": 4})

    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "stop")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_content_parts_equal_a_string(mesh, role):
    def answer(content):
        return chat(mesh, [{"role": role, "content": content}, *HI]).choices[0].message.content

    assert (
        answer([{"type": "text", "text": "Name a fruit."}]) == answer("Name a fruit.") != answer("")
    )


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(
            ["temperature", "stop", "tools", "n", "stream", "logprobs", "stream_options"]
        ),
        {"store": False, "user": "u", "metadata": {"a": "b"}, "some_new_field": 1},
        {
            "tools": [],
            "tool_choice": "auto",
            "logprobs": False,
            "response_format": {"type": "text"},
        },
        *({"stop": stop} for stop in ("", [""], [], "END", [f"END{n}" for n in range(10)])),
        *({"top_k": top_k} for top_k in (-1, 0, 999999, 10**30)),
        {"top_p": 1, "temperature": "1", "max_tokens": 12.0},
        {"max_tokens": 500, "max_completion_tokens": 12},
        {"model": None},
        {"model": "test/stub"},
    ],
    ids=str,
)
def test_forms_that_ask_for_nothing_new(mesh, fields):
    body = {"model": "stub", "messages": HI, "max_tokens": 12, "seed": 1} | fields

    reply = mesh.gateway.post("/v1/chat/completions", body).json()

    assert reply["choices"][0]["message"]["content"] == chat(mesh).choices[0].message.content


def test_zero_is_not_absent(mesh):
    def answers(**fields):
        return {complete(mesh, **({"seed": seed} | fields)).choices[0].text for seed in (1, -2, 3)}

    assert [len(answers(**f)) for f in ({}, {"temperature": 0}, {"seed": 0})] == [3, 1, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_json_whatever_its_content_type(mesh, encoding):
    body = json.dumps({"prompt": "鲸", "seed": 1}, ensure_ascii=False).encode(encoding)
    form = {"content-type": "application/x-www-form-urlencoded"}

    reply = mesh.gateway.post("/v1/completions", content=body, headers=form).json()

    assert reply["choices"][0]["text"] == complete(mesh, "鲸").choices[0].text


@pytest.mark.parametrize("max_tokens", [None, 500, 10**12])
def test_the_budget_is_the_room_left(mesh, max_tokens):
    reply = chat(mesh, [{"role": "user", "content": "x" * 4000}], max_tokens=max_tokens)

    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")


def test_choices_and_prompt_lists(mesh):
    reply = complete(mesh, ["a", "bc"], n=2, max_tokens=150)
    texts = [choice.text for choice in reply.choices]
    as_ids = complete(mesh, mesh.client.tokenize("bc"), max_tokens=150)

    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len(set(texts)) == 4
    assert texts[2] == as_ids.choices[0].text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2 + 3, 600)


def test_streamed_choices_equal_unstreamed_ones(mesh):
    texts = ["", "", ""]
    for chunk in chat(mesh, n=3, max_tokens=150, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""

    assert texts == [choice.message.content for choice in chat(mesh, n=3, max_tokens=150).choices]


def test_cached_tokens_are_reported_and_salts_keep_caches_apart(mesh):
    def cached(salt):
        reply = complete(mesh, "p" * 100, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("ours", "ours", "theirs")] == [0, 96, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_replies_name_the_request_and_the_worker(mesh, stream):
    def headers(request_id):
        body, sent = {"prompt": "Hi", "stream": stream}, {"x-request-id": request_id}
        return mesh.gateway.post("/v1/completions", body, headers=sent).headers

    assert headers("mine-1")["x-request-id"] == "mine-1"
    assert headers("not a <safe> id")["x-request-id"].isalnum()
    assert headers("a")["x-tokenloom-worker"] == mesh.worker.address
