"""/v1/messages, with Anthropic's client."""

import anthropic
import pydantic
import pytest

from harness.stub_worker import script
from harness.tools import BUSY_ANSWER, PARAMETERS, call, saying

TOOLS = [{"name": "lookup", "description": "Finds a product", "input_schema": PARAMETERS}]
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
BASE = {"model": "stub", "max_tokens": 500}


@pytest.fixture(scope="module")
def messages(mesh):
    return mesh.gateway.anthropic().messages


def test_every_kind_of_block_whole_and_streamed(messages):
    options = BASE | {"messages": saying(BUSY_ANSWER), "tools": TOOLS, "extra_body": {"seed": 1}}
    options["thinking"] = {"type": "enabled", "budget_tokens": 100}
    whole = messages.create(**options)
    with messages.stream(**options) as stream:
        text = "".join(stream.text_stream)
        streamed = stream.get_final_message()

    for message in (whole, streamed):
        thinking, said, *calls = message.content
        assert (thinking.thinking, said.text, text) == ("Hm.", "One moment.", "One moment.")
        assert [c.input for c in calls] == [{"sku": 7}, {"sku": 8, "note": "}{"}]
        assert (message.stop_reason, message.usage.output_tokens) == (
            "tool_use",
            len(BUSY_ANSWER) + 1,
        )


def test_a_tool_loop_and_its_token_count(messages):
    history = saying(call(sku=7))
    options = {"model": "stub", "tools": TOOLS, "system": [{"type": "text", "text": "Be brief."}]}
    first = messages.create(messages=history, max_tokens=200, **options)
    result = {
        "type": "tool_result",
        "tool_use_id": first.content[0].id,
        "content": script("A pear"),
    }
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]

    second = messages.create(messages=history, max_tokens=200, **options)

    assert (second.content[0].text, second.stop_reason) == ("A pear", "end_turn")
    assert (
        messages.count_tokens(messages=history, **options).input_tokens == second.usage.input_tokens
    )


def test_stop_reasons_and_prefill(messages):
    stopped = messages.create(**BASE, messages=saying("one, two"), stop_sequences=[","])
    cut = messages.create(**BASE | {"max_tokens": 50}, messages=saying(call(sku=7)), tools=TOOLS)
    prefilled = messages.create(
        **BASE, messages=[*saying("one, two"), {"role": "assistant", "content": "one"}]
    )

    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one",
        "stop_sequence",
        ",",
    )
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    assert prefilled.content[0].text == ", two"


def test_forced_tools_and_parse(messages):
    class Verdict(pydantic.BaseModel):
        sure: bool

    hi = [{"role": "user", "content": "Hi"}]
    forced = messages.create(
        **BASE, messages=hi, tools=TOOLS, tool_choice={"type": "tool", "name": "lookup"}
    )

    assert 1 <= forced.content[0].input["sku"] <= 99
    assert isinstance(
        messages.parse(**BASE, messages=hi, output_format=Verdict).parsed_output, Verdict
    )


def test_hints_are_named_and_not_refused(messages):
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}]

    reply = messages.with_raw_response.create(
        **BASE,
        messages=saying("Hi"),
        tools=[SEARCH, *TOOLS],
        output_config={"effort": "medium"},
        extra_body={"context_management": {"edits": edits}, "speed": "fast"},
    )

    assert reply.parse().content[0].text == "Hi"
    assert set(reply.headers["x-tokenloom-ignored"].split(", ")) == {
        "tools[web_search_20250305]",
        "output_config.effort",
        "context_management",
        "speed",
    }


def test_a_tool_reference_is_read_as_text(messages):
    def count(content):
        result = {"type": "tool_result", "tool_use_id": "1", "content": content}
        turns = [{"role": "user", "content": [result]}]
        return messages.count_tokens(model="stub", messages=turns).input_tokens

    reference = {"type": "tool_reference", "tool_name": "lookup"}
    assert count([reference]) == count("The tool lookup is available.")


def test_system_messages_add_and_remove_tools(messages):
    def count(content, tools):
        turns = [*saying("Hi"), {"role": "system", "content": content}]
        return messages.count_tokens(model="stub", messages=turns, tools=tools).input_tokens

    other = {"name": "other", "input_schema": {"type": "object"}}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[0]}}
    named = {"tool": {"type": "tool_reference", "name": "lookup"}}
    removed, back = named | {"type": "tool_removal"}, named | {"type": "tool_addition"}
    here, gone = "The tool lookup is available.", "The tool lookup is no longer available."

    assert count([added], [other]) == count(here, [other, *TOOLS])
    assert count([added], [other | {"name": "lookup"}]) == count(here, TOOLS)
    assert count([removed], [other, *TOOLS]) == count(gone, [other])
    assert count([removed, back], TOOLS) == count(f"{gone}\n{here}", TOOLS)


def test_the_billing_line_is_dropped_so_that_the_prefix_is_cached(messages):
    rules = {"type": "text", "text": "Be brief. " * 100, "cache_control": {"type": "ephemeral"}}

    def options(nonce):
        billing = f"x-anthropic-billing-header: cc_version=1; cch={nonce};"
        return {"system": [{"type": "text", "text": billing}, rules], "messages": saying("Hi")}

    first = messages.create(**BASE, **options("a")).usage
    second = messages.create(**BASE, **options("bb")).usage
    start, *_, end, _ = messages.create(**BASE, **options("ccc"), stream=True)
    unasked = messages.create(**BASE, system=rules["text"], messages=saying("Hi")).usage

    assert first.cache_read_input_tokens < 100 and unasked.cache_read_input_tokens == 0
    for usage in (second, start.message.usage, end.usage):
        assert usage.cache_read_input_tokens > 1000 and usage.cache_creation_input_tokens == 0
        assert usage.input_tokens + usage.cache_read_input_tokens == unasked.input_tokens


def test_models_pass_strict_validation(mesh):
    models = mesh.gateway.anthropic().models

    listed = list(models.list())

    assert (listed[0].id, listed[0].max_input_tokens) == ("test/stub", 4096)
    assert models.retrieve("stub").display_name == "stub"


def test_a_failure_in_the_stream_is_raised(messages):
    events = messages.create(**BASE, messages=saying("abcd", fault="nan", after=2), stream=True)

    with pytest.raises(anthropic.APIStatusError, match="NaN"):
        list(events)


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "other"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            "invalid_request_error",
            "'document'",
        ),
        (
            {"tools": [*TOOLS, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "invalid_request_error",
            "web_search_2025",
        ),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "invalid_request_error", "demands"),
        ({"tools": [SEARCH, *TOOLS * 2]}, "invalid_request_error", r"tools\[2].name repeats"),
        (
            {"messages": [{"role": "user", "content": "x" * 5000}]},
            "invalid_request_error",
            r"prompt is too long: 50\d\d tokens > 4096 maximum",
        ),
        ({"stop_sequences": ["x"] * 65}, "invalid_request_error", "stop_sequences"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_have_anthropics_shape(messages, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
        messages.create(**BASE | {"messages": saying("a")} | fields)

    assert refusal.value.body["error"]["type"] == kind
