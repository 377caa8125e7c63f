"""Structured output. The stub's logits are noise, so only the grammar makes an answer valid."""

import json
import re

import jsonschema
import pytest

from harness.models.vocabulary import byte_ids
from harness.stub_worker import script
from tokenloom import TokenloomError

HI = [{"role": "user", "content": "Hi"}]
WORD = {"type": "string", "maxLength": 6}
# Noise seldom closes a string or a list by itself.
CLOSERS = {str(id_): 3.5 for id_ in byte_ids('"]},')}


def record(*optional, **properties):
    required = [name for name in properties if name not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def array(items, **limits):
    return {"type": "array", "items": items, **limits}


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 130}),
    record("b", "c", a={"type": "boolean"}, b={"type": "null"}, c=WORD),
    record(**{'odd "key"\n': {"const": "鲸 </think> <s>"}}),
    record(outer=record(inner=record(value={"type": "number"}))),
    array({"type": "number", "exclusiveMinimum": -1, "maximum": 2.5}, minItems=2, maxItems=4),
    array(array({"type": "boolean"}, maxItems=2), maxItems=3),
    {"type": "array", "prefixItems": [WORD, {"type": "integer"}], "items": False, "minItems": 2},
    {"enum": ["red", "green", 3, None, {"a": [1]}]},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "integer", "multipleOf": 7, "minimum": -100, "maximum": 100},
    {"type": ["string", "null"]},
    {"anyOf": [record(cat=WORD), record(dog={"type": "integer"})]},
    {"oneOf": [record(kind={"const": "a"}, x=WORD), record(kind={"const": "b"}, y=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 9}]},
    {"type": "object", "additionalProperties": {"type": "integer"}},
    {"$defs": {"p": record(x={"type": "integer"})}, **array({"$ref": "#/$defs/p"}, maxItems=2)},
    record(value=WORD, children=array({"$ref": "#"}, maxItems=1)),
]


def answers(mesh, messages=HI, **options):
    defaults = {"model": "stub", "seed": 1, "max_tokens": 1500, "logit_bias": CLOSERS}
    defaults["reasoning_effort"] = "none"  # noise would never stop thinking
    return mesh.openai.chat.completions.create(messages=messages, **defaults | options).choices


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_ten_samples_of_each_schema_are_valid(mesh, schema):
    choices = answers(mesh, n=10, response_format=formatted(schema))

    assert [choice.finish_reason for choice in choices] == ["stop"] * 10
    for choice in choices:
        value = json.loads(choice.message.content)
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def test_json_object(mesh):
    for choice in answers(mesh, n=5, response_format={"type": "json_object"}):
        assert isinstance(json.loads(choice.message.content), dict)


def test_a_model_that_loves_whitespace_gets_little(mesh):
    blanks = {str(id_): 100 for id_ in byte_ids(" \n\t")}
    schema = record(a={"const": 1}, b=array({"const": 2}, minItems=2, maxItems=2))
    greedy = schema | {"x-guidance": {"whitespace_flexible": True}}

    [choice] = answers(mesh, response_format=formatted(greedy), logit_bias=blanks)

    assert choice.message.content == '{"a": 1, "b": [2, 2]}'


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r" \d{2}/[a-c]+ é"}, r" [0-9]{2}/[a-c]+ é"),
        ({"guided_regex": "a|b"}, "a|b"),
        ({"choice": ["yes", "yes, sir", 'say "no"\n']}, 'yes|yes, sir|say "no"\n'),
        ({"structured_outputs": {"choice": ["a"]}}, "a"),
        ({"guided_json": '{"const": 1}'}, "1"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= [0-9] ("+" [0-9])?'}, r"\d(\+\d)?"),
    ],
    ids=str,
)
def test_extensions_on_both_routes(mesh, fields, pattern):
    options = {"model": "stub", "n": 4, "max_tokens": 200, "seed": 1, "extra_body": fields}
    texts = [c.message.content for c in answers(mesh, **options)]
    texts += [c.text for c in mesh.openai.completions.create(prompt="Hi", **options).choices]

    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_model_may_think_before_its_json(mesh):
    messages = [{"role": "user", "content": script("<think>\n{ hm\n</think>\n\n[true]")}]

    [choice] = answers(
        mesh,
        messages,
        response_format=formatted(array({"type": "boolean"})),
        reasoning_effort="low",
    )

    assert (choice.message.reasoning_content, choice.message.content) == ("{ hm", "[true]")


def test_an_answer_that_is_cut_short_says_so(mesh):
    [choice] = answers(mesh, response_format=formatted(SCHEMAS[0]), max_tokens=5)

    assert choice.finish_reason == "length"


def test_an_update_cannot_add_a_stop(mesh):
    generation = mesh.client.complete(script(seconds=0.01), regex="a{900}")

    with generation, pytest.raises(TokenloomError, match="stop cannot be combined"):
        generation.update(stop="a")


def test_min_tokens_holds_beside_a_reasoning_budget(mesh):
    assert (
        len(mesh.client.chat(script("a"), min_tokens=9, reasoning_budget=5).result().token_ids) > 9
    )
