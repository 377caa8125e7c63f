"""What goes to servers of each kind, and what is made of their replies."""

import asyncio
import json

import openai
import pytest

from harness.cluster import run
from tests.support.upstreams.scripted_upstream import DONE, Status, chunk, saying
from tokenloom import TokenloomError
from tokenloom.internal.thinking import SWITCHED_ON
from tokenloom_gateway.ignored import IGNORED_HEADER
from tokenloom_service.sse import read_events

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("fan", "lamp")]


def piece(arguments, name=None, **place):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **place}])


@pytest.mark.parametrize("size", [1, 2, 3, 1000])
def test_events_are_read_however_they_are_framed_and_cut(size):
    stream = (
        '\ufeff: hello\r\n\r\nevent: x\r\nid: 1\r\ndata: {"a":\r\ndata: "鲸🦊\u2028"}\r\n\r\n'
        'data:\n\n: ping\n\ndata:{"b":1}\ndata: {"c":2}\r\rdata: [DONE]'
    ).encode()

    async def pieces():
        for start in range(0, len(stream), size):
            yield stream[start : start + size]

    async def read():
        return [event async for event in read_events(pieces())]

    *events, last = asyncio.run(read())
    assert (list(map(json.loads, events)), last) == (
        [{"a": "鲸🦊\u2028"}, {"b": 1}, {"c": 2}],
        DONE,
    )


def test_a_plain_server_gets_only_what_was_asked_and_none_of_the_callers_headers(site, plain):
    messages = [{"role": "developer", "content": "Be brief."}, *HI]
    neutral = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": False}

    reply = site.http.openai("the-callers-key").chat.completions.create(
        model=plain.name, messages=messages, temperature=0, seed=3, stop="END", extra_body=neutral
    )

    ((_, headers, body),) = plain.server.seen
    assert body == {
        "model": "theirs",
        "messages": [{"role": "system", "content": "Be brief."}, *HI],
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "seed": 3,
        "stop": ["END"],
    }
    assert "the-callers-key" not in str(headers)
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("Hello there", 12)


def test_usage_that_was_not_told_is_not_made_up(site, plain):
    plain.server.reply = saying("Hello", " there", usage=None)[:-1]  # nor is there a [DONE]
    body = {"model": plain.name, "messages": HI}

    whole = site.http.post("/api/v1/chat/completions", body).json()
    chunks = site.openai.chat.completions.create(
        **body, stream=True, stream_options={"include_usage": True}
    )
    response = site.openai.responses.create(model=plain.name, input="Hi")
    message = site.http.anthropic().messages.create(**body, max_tokens=9)

    assert (whole["choices"][0]["message"]["content"], whole["usage"]) == ("Hello there", None)
    assert {chunk.usage for chunk in chunks} == {None}
    assert (response.output_text, response.usage) == ("Hello there", None)
    assert (message.content[0].text, message.usage.output_tokens) == ("Hello there", 0)
    assert site.openai.models.retrieve(plain.name).max_model_len is None
    assert site.http.get(f"/models/{plain.name}/info").json()["max_total_tokens"] is None


def test_a_server_that_refuses_to_be_asked_for_usage_is_not_asked(site, plain):
    refusal = Status(422, {"detail": [{"loc": ["body", "stream_options"], "msg": "forbidden"}]})
    plain.server.reply = lambda body: refusal if "stream_options" in body else saying("Fine")

    assert site.python.chat("Hi", model=plain.name).result().text == "Fine"


def test_hints_that_a_server_cannot_take_are_named(site, plain):
    def ask(**fields):
        reply = site.http.post(
            "/v1/chat/completions", {"model": plain.name, "messages": HI, **fields}
        )
        return reply.json()["choices"][0]["message"]["content"], reply.headers[IGNORED_HEADER]

    refusal = Status(400, {"error": {"message": '"theirs" does not support thinking'}})
    plain.server.reply = lambda body: refusal if "reasoning_effort" in body else saying("Fine")

    assert ask(think="high") == ask(think=True) == ("Fine", "think")
    assert ask(thinking_token_budget=9) == ("Fine", "thinking_token_budget")
    assert ask(return_token_ids=True) == ("Fine", "return_token_ids")


def test_anthropics_thinking_is_named_only_if_nothing_turns_it_on(site, plain, ending):
    vllm = site.scripted(ending, owned_by="vllm", max_model_len=64)

    def ignored(upstream, **fields):
        body = {"model": upstream.name, "messages": HI, "thinking": {"type": "enabled"}}
        reply = site.http.post("/v1/messages", body | fields)
        assert reply.json()["content"][0]["text"] == "Fine"
        return reply.headers.get(IGNORED_HEADER)

    refusal = Status(400, {"error": {"message": "Unexpected reasoning effort high"}})

    def picky(body):
        return refusal if "reasoning_effort" in body else saying("Fine")

    plain.server.reply, vllm.server.reply = saying("Fine"), picky
    assert ignored(plain) is ignored(vllm) is None
    assert vllm.server.seen[-1].body["chat_template_kwargs"] == SWITCHED_ON
    assert ignored(vllm, output_config={"effort": "high"}) == "output_config.effort"
    plain.server.reply = picky
    assert ignored(plain) == "thinking"


def test_a_server_that_neither_streams_nor_stops_is_understood(site, plain):
    choice = {"message": {"content": "one two three"}, "finish_reason": "length"}
    plain.server.reply = Status(200, json.dumps({"choices": [choice]}, indent=2))

    result = site.python.chat("Hi", model=plain.name, stop=" th").result()

    assert (result.text, result.finish_reason) == ("one two", "stop_string")


@pytest.mark.parametrize(
    "field",
    [
        *({"top_k": 5}, {"min_p": 0.1}, {"repetition_penalty": 1.1}, {"typical_p": 0.5}),
        *({"ignore_eos": True}, {"min_tokens": 2}, {"stop_token_ids": [1]}, {"priority": 1}),
        *({"regex": "a"}, {"grammar": "a"}, {"choice": ["a"]}, {"cache_salt": "a"}),
        *({"chat_template_kwargs": {"a": 1}}, {"truncate_prompt_tokens": 5}),
    ],
    ids=min,
)
def test_what_an_unknown_server_might_ignore_is_refused_by_name(site, plain, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        site.openai.chat.completions.create(model=plain.name, messages=HI, extra_body=field)

    assert (refusal.value.param, refusal.value.code) == (*field, "unsupported_parameter")
    assert not plain.server.seen


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("logprobs", {"logprobs": True}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": "required"}),
        ("response_format", {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_standard_field_that_was_ignored_is_an_error(site, plain, name, fields):
    reply = site.http.post("/v1/chat/completions", {"model": plain.name, "messages": HI, **fields})

    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(f"{name} is not supported")


def test_prose_in_place_of_json_is_an_error_even_if_it_is_cut_short(site, plain):
    def answer(text):
        plain.server.reply = saying(text, finish="length")
        return site.python.chat("Hi", model=plain.name, json_schema={}).result().text

    assert answer(' {"a": [') == ' {"a": ['
    with pytest.raises(TokenloomError, match="is not JSON"):
        answer("the sky is")


def test_a_whole_reply_needs_neither_a_finish_reason_nor_sensible_counts(site, plain):
    body = {"choices": [{"message": {"content": "Hello"}}], "usage": {"prompt_tokens": 3.9}}
    plain.server.reply = Status(200, body)

    reply = site.openai.chat.completions.create(model=plain.name, messages=HI)

    assert (reply.choices[0].message.content, reply.usage) == ("Hello", None)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": "Hi"}, "no route for completions"),
        ("/v1/embeddings", {"input": "Hi"}, "gives no embeddings"),
        ("/v1/tokenize", {"prompt": "Hi"}, "cannot tokenize"),
        ("/v1/messages/count_tokens", {"messages": HI}, "cannot tokenize"),
    ],
)
def test_operations_that_it_lacks_are_refused(site, plain, path, body, cause):
    reply = site.http.post(path, body | {"model": plain.name})

    assert reply.status_code == 400 and cause in reply.text


@pytest.mark.parametrize(
    "pieces",
    [
        [
            *(piece("", "fan", index=0, id="a"), piece('{"on"', index=0, id="a")),
            *(
                piece('{"on":', "lamp", index=1, id="b"),
                piece(":1}", index=0),
                piece("2}", index=1),
            ),
        ],
        [piece('{"on":1}', "fan", index=0, id="a"), piece('{"on":2}', "lamp", index=0, id="b")],
        [piece({"on": 1}, "fan"), piece("", "lamp"), piece('{"on":2}')],
    ],
    ids=["interleaved", "one index", "no ids"],
)
def test_reasoning_and_calls_arrive_in_order(site, plain, pieces):
    thoughts = [chunk(reasoning_content="Both"), chunk(reasoning=" of them.")]
    plain.server.reply = [*thoughts, chunk("Now."), *pieces, *saying()[1:]]
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in ("fan", "lamp")]
    body = {"model": plain.name, "messages": HI, "max_tokens": 99}

    with site.http.anthropic().messages.stream(
        **body, tools=tools, thinking={"type": "adaptive"}
    ) as s:
        message = s.get_final_message()
    (choice,) = site.openai.chat.completions.create(**body, tools=TOOLS).choices

    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == (
        "Both of them.",
        "Now.",
        "tool_use",
    )
    assert [(call.name, call.input) for call in calls] == [("fan", {"on": 1}), ("lamp", {"on": 2})]
    assert len({call.id for call in calls}) == 2
    assert [json.loads(c.function.arguments)["on"] for c in choice.message.tool_calls] == [1, 2]


def test_past_calls_go_back_as_they_came(site, plain):
    call = {"id": "a", "type": "function", "function": {"name": "fan", "arguments": '{"on": 1}'}}
    messages = [
        *HI,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "a"},
    ]

    site.openai.chat.completions.create(model=plain.name, messages=messages, tools=TOOLS)

    body = plain.server.seen[0].body
    assert body["messages"] == messages
    assert [tool["function"]["name"] for tool in body["tools"]] == ["fan", "lamp"]


def test_an_update_is_refused_and_the_answer_goes_on(site, plain):
    plain.server.reply = saying(*"ab" * 100)
    generation = site.python.chat("Hi", model=plain.name)

    with pytest.raises(TokenloomError, match="update is not supported"):
        generation.update(temperature=0)

    assert generation.result().text == "ab" * 100


def test_vllm_gets_its_own_fields_and_a_budget_that_fits(site, ending):
    vllm = site.scripted(ending, owned_by="vllm", max_model_len=64, routes=["completions"])
    overflow = Status(400, {"error": {"message": "This model's maximum context length is 64"}})
    vllm.server.reply = lambda body: overflow if "max_tokens" in body else saying("aa")
    options = {"top_k": 5, "repetition_penalty": 1.5, "regex": "a+", "reasoning_effort": "none"}

    result = site.python.chat("Hi", model=vllm.name, max_tokens=500, **options).result()

    first, second = (seen.body for seen in vllm.server.seen)
    assert (result.text, first) == ("aa", second | {"max_tokens": 64})
    assert (second["top_k"], second["repetition_penalty"]) == (5, 1.5)
    assert second["structured_outputs"] == {"regex": "a+"}
    assert second["chat_template_kwargs"]["enable_thinking"] is False

    cut = {"truncate_prompt_tokens": 5, "truncation_side": "right", "add_special_tokens": False}
    site.python.complete("Hi", model=vllm.name, **cut).result()
    assert vllm.server.seen[-1].body.items() >= cut.items()

    with pytest.raises(TokenloomError, match="may not set 'chat_template'"):
        site.python.chat("Hi", model=vllm.name, chat_template_kwargs={"chat_template": "x"})

    counted = [
        chunk(text) | {"usage": {"completion_tokens": n}} for n, text in enumerate("a.b.c", 1)
    ]
    vllm.server.reply = counted
    stopped = site.python.chat("Hi", model=vllm.name, stop=".", min_tokens=3).result()
    assert (stopped.text, stopped.usage.completion_tokens) == ("a.b", 4)

    scores = {"tokens": ["b"], "token_logprobs": [-2], "top_logprobs": [{"b": -2, "a": -1}]}
    vllm.server.reply = [{"choices": [{"text": "b", "logprobs": scores, "finish_reason": "stop"}]}]
    (token,) = site.python.complete("Hi", model=vllm.name, logprobs=1).result().logprobs
    assert (token.token, token.logprob, [top.token for top in token.top]) == (b"b", -2, [b"a"])
    generated = site.http.post(f"/models/{vllm.name}/generate", {"inputs": "Hi"})
    assert generated.json() == {"generated_text": "b"}
    assert "logprobs" not in vllm.server.seen[-1].body


def test_a_continued_message_is_not_repeated_by_any_build_of_llama_cpp(site, ending):
    llama = site.scripted(ending, owned_by="llamacpp")
    messages = [*HI, {"role": "assistant", "content": "Well, I"}]

    for first in ("'m", "Well, I'm"):
        llama.server.reply = saying(first, " glad")
        message = site.http.anthropic().messages.create(
            model=llama.name, messages=messages, max_tokens=9
        )
        assert message.content[0].text == "'m glad"


def test_doctor_status_and_bench_take_a_server_that_only_chats(site, plain):
    mesh = ["--registry", site.addresses]

    doctor, status = run("doctor", *mesh), run("status", *mesh)
    bench = run("bench", site.http.url, "--model", plain.name, "--requests", 2, "--runs", 1)

    assert f"{plain.worker.address} answers 'Hello' with 'Hello there'" in doctor.stdout
    assert [line.split()[-2] for line in status.stdout.splitlines() if plain.name in line] == ["-"]
    assert (doctor.returncode, bench.returncode) == (0, 0), doctor.stdout + bench.stderr
