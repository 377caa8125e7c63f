"""What a template prints for a turn, fed in as the model's output, gives that turn back."""

import random

import jsonschema
import numpy as np
import pytest

from harness.models.formats import FORMATS
from harness.text_only import (
    RefusedError,
    deltas_of,
    ids_of,
    joined,
    parts_of,
    prompt_of,
    resumed,
    start_of,
    text_model,
    written_by,
)
from tokenloom import TokenloomError
from tokenloom_worker.runtimes.pipeline.prepare import prepare

HI = [{"role": "user", "content": "Hi"}]
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer", "maximum": 9},
    "exact": {"type": "boolean"},
    "limits": {"type": "object"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"enum": ["x", "y z"]}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"name": "weather", "parameters": SCHEMA}, {"name": "now"}]
STRICT = [tool | {"strict": True} for tool in TOOLS]
ARGUMENTS = {"city": 'São\n  "Paulo" <3', "code": "7", "days": 7, "exact": True}
ARGUMENTS |= {"limits": {"most": 1.5}, "note": None, "tags": ["x", "y z"]}
CALLS = [("weather", ARGUMENTS), ("now", {})]
THOUGHT = "Let me add."


@pytest.fixture(scope="module", params=FORMATS)
def model(request):
    return text_model(*FORMATS[request.param])


def output(model, text="", calls=()):
    """What the template prints after the prompt."""
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    turn = {"role": "assistant", "content": text, "reasoning_content": THOUGHT}
    render = model.chat_format.template.render
    return render([*HI, turn | {"tool_calls": listed}], cue=False).removeprefix(render(HI, True))


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}], ids=["alone", "with tools"])
def test_reasoning_and_text(model, options):
    answer = written_by(model, output(model, "four"), HI, **options)

    assert parts_of(answer) == (
        THOUGHT,
        "four",
        [],
    )


def test_structured_output_follows_the_reasoning(model):
    written = "".join(output(model, "444").partition("444")[:2])

    assert parts_of(written_by(model, written, HI, regex="4+")) == (THOUGHT, "444", [])
    with pytest.raises(RefusedError):
        written_by(model, written.replace("444", "five"), HI, regex="4+")


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["loose", "strict"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_keep_their_types(model, tools, choice):
    calls = CALLS if model.chat_format.answer_format.call_format.between else CALLS[:1]

    answer = written_by(model, output(model, calls=calls), HI, tools=tools, tool_choice=choice)

    assert parts_of(answer) == (THOUGHT, "", calls)


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("four", []),
        ("", [("other", {})]),
        ("", [("weather", {"days": 1})]),
        ("", [("weather", {"city": "Oslo", "days": 10})]),
        ("", [("weather", {"city": "Oslo", "tags": ["w"]})]),
    ],
    ids=["text", "unknown tool", "missing", "too large", "not listed"],
)
def test_what_a_forced_strict_call_refuses(model, text, calls):
    with pytest.raises(RefusedError):
        written_by(model, output(model, text, calls), HI, tools=STRICT, tool_choice="required")


@pytest.mark.parametrize("value", ["text", "07", 7, None, ["x"]])
def test_a_strict_argument_takes_each_of_its_types(model, value):
    kinds = [{"type": ["string", "null"]}, PROPERTIES["tags"], {"enum": [7]}]
    tools = [{"name": "f", "parameters": {"properties": {"a": {"anyOf": kinds}}}, "strict": True}]
    calls = [("f", {"a": value})]

    assert parts_of(written_by(model, output(model, calls=calls), HI, tools=tools))[2] == calls


def test_a_string_cannot_end_before_it_is_long_enough(model):
    text = {"type": "string", "minLength": 30, "maxLength": 300}
    tools = [{"name": "f", "parameters": {"properties": {"a": text}}, "strict": True}]
    long, short = (output(model, calls=[("f", {"a": "x" * count})]) for count in (30, 2))

    assert parts_of(written_by(model, long, HI, tools=tools))[2] == [("f", {"a": "x" * 30})]
    with pytest.raises(RefusedError):
        written_by(model, short, HI, tools=tools)


def test_whatever_the_grammar_allows_fits_the_schema(model):
    """Text that looks like another type is the hard case for a syntax without quotes."""
    short = {"type": "string", "pattern": "^[0-9a]{1,2}$"}
    members = {"a": {"anyOf": [short, {"enum": [3, None]}]}, "b": short, "c": PROPERTIES["tags"]}
    schema = {"type": "object", "properties": members, "required": list(members)}
    tools = [{"name": "f", "parameters": schema, "strict": True}]
    start = start_of(HI, tools=tools, tool_choice="required", reasoning_effort="none")
    start.spec.chat.parallel_tool_calls = False
    for seed in range(8):
        prepared, rng, deltas = prepare(start, model), random.Random(seed), []
        while not prepared.transcript.finished:
            allowed = np.unpackbits(prepared.sequence.guide.allowed(), bitorder="little")
            deltas += deltas_of(model, prepared, [int(rng.choice(np.flatnonzero(allowed)))])

        _, text, [(_, arguments)] = parts_of(joined(deltas))
        assert not text
        jsonschema.validate(arguments, schema)


def test_arguments_are_streamed_and_a_replica_goes_on_from_any_token(model):
    start = start_of(HI, tools=TOOLS)
    ids = ids_of(model, output(model, "So.", [("weather", {"city": "a <b", "days": 7})]))
    prepared = prepare(start, model)

    deltas = deltas_of(model, prepared, ids)

    assert {"a", "b"} <= {call.arguments[-1:] for delta in deltas for call in delta.tool_calls}
    for at in range(0, len(ids), 5):
        replica = resumed(model, start, prepared.accepted, ids[:at])
        assert deltas_of(model, replica, ids[at:]) == deltas[at:]


def test_the_template_prints_the_tools_and_the_history(model):
    calls = [{"id": name, "name": name, "arguments": arguments} for name, arguments in CALLS]
    results = [{"role": "tool", "content": f"of {name}", "tool_call_id": name} for name, _ in CALLS]
    messages = [*HI, {"role": "assistant", "reasoning": THOUGHT, "tool_calls": calls}, *results]

    prompt = prompt_of(model, messages, tools=TOOLS)

    assert prompt.startswith("(tools)") and "You can use" not in prompt
    assert output(model, calls=CALLS[:1]).partition("Paulo")[0] in prompt
    assert "of weather" in prompt and "of now" in prompt


def test_a_broken_call_in_the_history_keeps_the_templates_tools(model):
    call = {"id": "1", "name": "now", "arguments": '{"cut sho'}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "No"}]

    prompt = prompt_of(model, messages, tools=TOOLS)

    assert prompt.startswith("(tools)") and "cut sho" in prompt


def test_an_answer_that_an_older_release_began_is_read_as_it_was_begun(model):
    start = start_of(HI, tools=TOOLS)
    accepted = prepare(start, model).accepted
    assert accepted.parameters.answer_format
    ids = ids_of(model, '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>')

    accepted.parameters.answer_format = ""
    deltas = deltas_of(model, resumed(model, start, accepted, []), ids)

    assert parts_of(joined(deltas)) == ("", "", [("now", {})])
    accepted.parameters.answer_format = "of a later release"
    with pytest.raises(TokenloomError, match="in another format"):
        resumed(model, start, accepted, [])
