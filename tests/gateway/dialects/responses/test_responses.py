"""/v1/responses, with OpenAI's client."""

import json

import openai
import pytest

from harness.stub_worker import script
from harness.tools import BUSY_ANSWER, FUNCTION, TOOLS

FLAT_TOOLS = [{"type": "function", **FUNCTION}]


def summary(response):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def test_every_kind_of_item_whole_and_streamed(mesh):
    options = {"model": "stub", "input": script(BUSY_ANSWER), "tools": FLAT_TOOLS}
    whole = mesh.openai.responses.create(**options)
    with mesh.openai.responses.stream(**options) as stream:
        events = list(stream)
        streamed = stream.get_final_response()

    assert (
        summary(whole)
        == summary(streamed)
        == [
            ("reasoning", "Hm."),
            ("message", "One moment."),
            ("function_call", '{"sku": 7}'),
            ("function_call", '{"sku": 8, "note": "}{"}'),
        ]
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(e.delta for e in events if e.type == "response.output_text.delta")
        == whole.output_text
    )
    assert whole.status == "completed" and whole.usage.output_tokens == len(BUSY_ANSWER) + 1


def test_its_output_goes_back_in_as_the_same_conversation_as_chats(mesh):
    question = {"role": "user", "content": [{"type": "input_text", "text": script(BUSY_ANSWER)}]}
    options = {"model": "stub", "instructions": "Be brief.", "tools": FLAT_TOOLS}
    first = mesh.openai.responses.create(input=[question], **options)
    calls = first.output[2:]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": script("Done")}
        for c in calls
    ]

    second = mesh.openai.responses.create(input=[question, *first.output, *results], **options)

    made = [{"id": c.call_id, "name": c.name, "arguments": c.arguments} for c in calls]
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": script(BUSY_ANSWER)},
        {"role": "assistant", "content": "One moment.", "tool_calls": made},
        *[{"role": "tool", "content": script("Done")}] * 2,
    ]
    assert second.output_text == "Done"
    assert second.usage.input_tokens == len(mesh.client.tokenize(chat, tools=TOOLS))


def test_structured_text_logprobs_and_a_limit(mesh):
    text = {"format": {"type": "json_schema", "name": "it", "schema": {"const": [1, 2]}}}
    options = {"model": "stub", "input": "Hi", "text": text, "reasoning": {"effort": "none"}}

    whole = mesh.openai.responses.create(**options, include=["message.output_text.logprobs"])
    cut = mesh.openai.responses.create(**options, max_output_tokens=2)

    assert json.loads(whole.output_text) == [1, 2]
    assert (whole.text.format.name, whole.text.format.schema_) == ("it", {"const": [1, 2]})
    assert (
        "".join(entry.token for entry in whole.output[0].content[0].logprobs).strip()
        == whole.output_text
    )
    assert (cut.status, cut.output[0].status) == ("incomplete", "incomplete")
    assert cut.incomplete_details.reason == "max_output_tokens"


def test_a_failure_in_the_stream_is_raised(mesh):
    events = mesh.openai.responses.create(
        model="stub", input=script("abcd", fault="nan", after=2), stream=True
    )

    with pytest.raises(openai.APIError, match="NaN"):
        list(events)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "needs a store"),
        ({"background": True}, "background", "--database none"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]", "store: false"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content",
            "input_image",
        ),
        ({"input": "x" * 5000}, "input", "too long"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refused_by_name(mesh, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        mesh.openai.responses.create(**{"model": "stub", "input": "Hi"} | fields)

    assert refusal.value.param == param
