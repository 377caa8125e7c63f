"""Schemas as zod and pydantic write them. The stub's logits are noise."""

import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from harness.cluster import eventually
from harness.models.vocabulary import byte_ids

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "reasoning_effort": "none"}
CLOSERS = {str(id_): 3.5 for id_ in byte_ids('"]},')}
WORD = {"type": "string", "maxLength": 4}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
LOOK_AHEAD = WORD | {"pattern": "^(?!\\.)[a-z.]+$"}
DISTINCT = {"type": "array", "items": DIGIT, "maxItems": 3, "uniqueItems": True}


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]


class Record(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    secret: Annotated[pydantic.SecretStr, pydantic.Field(max_length=4)]


def holding(**properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": list(properties)}


def formatted(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **more}}}


def ask(mesh, fields):
    return mesh.gateway.post("/v1/chat/completions", CHAT | {"logit_bias": CLOSERS} | fields)


def values(reply):
    assert reply.status_code == 200, reply.text
    return [json.loads(choice["message"]["content"]) for choice in reply.json()["choices"]]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": DIGIT},
        {"anyOf": [{"not": {}}, DIGIT]},
        *(WORD | {"format": name} for name in ("path", "binary", "password")),
        DISTINCT | {"uniqueItems": False},
        holding(uniqueItems=WORD | {"format": "path"}, format={"const": {"not": {}}}),
    ],
    ids=lambda schema: str(schema)[-40:],
)
def test_what_constrains_nothing_passes_even_if_strict(mesh, schema):
    reply = ask(mesh, formatted(holding(it=schema), strict=True) | {"n": 2})

    for value in values(reply):
        jsonschema.validate(value, holding(it=schema))
    assert "x-tokenloom-ignored" not in reply.headers


def test_pydantic_takes_the_answers_to_its_own_schema(mesh):
    reply = ask(mesh, formatted(Record.model_json_schema(), strict=True) | {"n": 3})

    assert [Record(**value).id.version for value in values(reply)] == [4] * 3


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (LOOK_AHEAD, "pattern"),
        (WORD | {"pattern": "^[a-z[]+$"}, "pattern"),  # JavaScript's, and no regex in Rust
        (DISTINCT, "uniqueItems"),
        ({"oneOf": [WORD, WORD | {"minLength": 2}]}, "oneOf"),
        (WORD | {"format": "json-string"}, "format"),
        (DIGIT | {"not": {"const": 3}}, "not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_what_cannot_be_enforced_is_skipped_and_only_without_strict(mesh, schema, keyword):
    code = {"type": "string", "pattern": "^[A-C]{3}$"}
    whole, rest = holding(it=schema, code=code), {k: v for k, v in schema.items() if k != keyword}

    reply = ask(mesh, formatted(whole) | {"n": 2})

    for value in values(reply):
        jsonschema.validate(value, holding(it=rest, code=code))
    assert reply.headers["x-tokenloom-ignored"] == f"response_format.{keyword}"
    for required in (formatted(whole, strict=True), {"json_schema": whole}):
        assert "cannot be enforced" in ask(mesh, required).json()["error"]["message"]


def test_a_required_call_names_what_its_schema_lost(mesh):
    def ignored(schema, **more):
        tool = {"function": {"name": "f", "parameters": holding(it=schema), **more}}
        reply = ask(mesh, {"tools": [tool], "tool_choice": "required", "max_tokens": 1})
        assert reply.status_code == 200, reply.text
        return reply.headers.get("x-tokenloom-ignored")

    assert ignored(DISTINCT) == "tools[0].function.parameters.uniqueItems"
    assert ignored(LOOK_AHEAD) == "tools[0].function.parameters"
    assert ignored(WORD | {"format": "path"}, strict=True) is None


@pytest.mark.slow
def test_a_replica_skips_the_same_keywords(cluster):
    [first], client = cluster.workers(1), cluster.client()
    words = {"type": "array", "items": LOOK_AHEAD, "minItems": 300, "maxItems": 300}
    options = CHAT | {"json_schema": words | {"uniqueItems": True}, "lenient_schema": True}
    expected = client.chat(**options).result()

    with client.chat(**options) as generation:
        next(iter(generation))  # the worker then waits for its reader
        cluster.workers(1)
        eventually(lambda: len(client.workers()) == 2)
        first.kill()
        result = generation.result()

    assert generation.moves and (result.text, result.inexact) == (expected.text, False)
    assert generation.accepted.ignored == ["json_schema.pattern", "json_schema.uniqueItems"]
