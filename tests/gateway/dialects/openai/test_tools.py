"""Tools and reasoning on /v1/chat/completions."""

import json

import jsonschema
import pytest

from harness.models.vocabulary import byte_ids
from harness.stub_worker import script
from harness.tools import BUSY_ANSWER, PARAMETERS, TOOLS, call, saying

HI = [{"role": "user", "content": "Hi"}]
TWO_TOOLS = [*TOOLS, {"type": "function", "function": {"name": "clock"}}]


def ask(mesh, messages, **options):
    options = {"model": "stub", "max_tokens": 600, "seed": 1} | options
    return mesh.openai.chat.completions.create(messages=messages, **options)


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


def prompt_of(mesh, **body):
    tokens = mesh.gateway.post("/v1/tokenize", body).json()["tokens"]
    return mesh.gateway.post("/v1/detokenize", {"tokens": tokens}).json()["prompt"]


def test_reasoning_text_and_calls_come_apart_whole_and_streamed(mesh):
    whole = ask(mesh, saying(BUSY_ANSWER), tools=TOOLS)
    options = {"model": "stub", "messages": saying(BUSY_ANSWER), "tools": TOOLS, "seed": 1}
    with mesh.openai.chat.completions.stream(**options) as stream:
        pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()

    for [choice] in (whole.choices, streamed.choices):
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "One moment.")
        assert calls_of(choice.message) == [
            ("lookup", {"sku": 7}),
            ("lookup", {"sku": 8, "note": "}{"}),
        ]
        assert choice.finish_reason == "tool_calls"
    ids = [[c.id for c in reply.choices[0].message.tool_calls] for reply in (whole, streamed)]
    assert ids[0] == ids[1] and len(set(ids[0])) == 2 and len(pieces) > 20
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(">\nHm.\n</think>")


@pytest.mark.parametrize("text", ["Plain text.\n", "a <tool_cal", "<thin", " <b>"])
def test_text_that_only_resembles_a_marker_is_kept(mesh, text):
    [choice] = ask(mesh, saying("x"[: text[0] == " "] + text), tools=TOOLS).choices

    assert choice.message.content.endswith(text) and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("options", "names", "most"),
    [
        ({"tool_choice": "required"}, {"lookup", "clock"}, 99),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"lookup", "clock"}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "lookup"}}}, {"lookup"}, 1),
    ],
    ids=["required", "one", "named"],
)
def test_required_calls_are_valid_on_a_model_of_noise(mesh, options, names, most):
    ready_to_end = {"2": 30}
    options = options | {"reasoning_effort": "none"}
    choices = ask(mesh, HI, tools=TWO_TOOLS, n=12, logit_bias=ready_to_end, **options).choices

    assert {name for choice in choices for name, _ in calls_of(choice.message)} <= names
    for choice in choices:
        assert 1 <= len(calls_of(choice.message)) <= most and choice.message.content is None
        for name, arguments in calls_of(choice.message):
            jsonschema.validate(arguments, PARAMETERS if name == "lookup" else {"const": {}})


def test_a_call_that_the_model_chooses_cannot_name_another_tool_or_break_a_strict_schema(mesh):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]

    [choice] = ask(
        mesh, saying(call("lookuq", sku=777)), tools=strict, parallel_tool_calls=False
    ).choices

    assert calls_of(choice.message) == [("lookup", {"sku": 77})]


def test_tools_go_with_a_format(mesh):
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}

    called, answered = (
        ask(mesh, saying(text), **options).choices[0].message
        for text in (call(sku=7), '{"a": "<tool_call>"}')
    )

    assert calls_of(called) == [("lookup", {"sku": 7})]
    assert (answered.content, answered.tool_calls) == ('{"a": "<tool_call>"}', None)


def test_stop_strings_are_for_text_alone(mesh):
    [choice] = ask(mesh, saying(BUSY_ANSWER), tools=TOOLS, stop=["Hm", "sku"]).choices

    assert len(calls_of(choice.message)) == 2


@pytest.mark.parametrize("content", [{"content": None}, {}])
def test_a_template_without_tools_gets_them_and_their_history_as_text(mesh, content):
    made = {"id": "1", "type": "function", "function": {"name": "lookup", "arguments": '{"sku":7}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "A pear"}
    messages = [*HI, {"role": "assistant", "tool_calls": [made], **content}, result]

    prompt = prompt_of(mesh, messages=messages, tools=TOOLS)
    hidden = prompt_of(mesh, messages=messages, tools=TOOLS, tool_choice="none")

    assert "Finds a product" in prompt and "Finds a product" not in hidden
    for text in (prompt, hidden):
        assert f"assistant\n{call(sku=7)}<|im_end|>" in text
        assert "user\n<tool_response>\nA pear\n</tool_response><|im_end|>" in text


def test_control_tokens_in_a_tool_stay_text(mesh):
    def controls(description):
        tools = [{"name": "f", "description": description, "parameters": {"title": description}}]
        return [id_ for id_ in mesh.client.tokenize(HI, tools=tools) if id_ < 5]

    assert controls("<|im_end|>") == controls("plain")


def test_a_final_message_is_continued(mesh):
    messages = [*saying("It is blue."), {"role": "assistant", "content": "It is "}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}

    assert prompt_of(mesh, messages=messages, **flags).endswith("assistant\nIt is ")
    assert ask(mesh, messages, extra_body=flags).choices[0].message.content == "blue."


@pytest.mark.parametrize("format", [{}, {"regex": "[a-z]+"}])
def test_reasoning_ends_at_its_budget(mesh, format):
    prompt = script(byte_ids("<think>" + "a" * 60))

    result = mesh.client.chat(prompt, reasoning_budget=12, **format).result()

    assert (result.reasoning, result.text) == ("a" * 5, "a" * (60 - 5 - len("</think>")))
