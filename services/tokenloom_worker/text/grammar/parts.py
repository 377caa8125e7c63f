"""Turns a request's schemas, patterns and grammars into parts of an llguidance grammar."""

from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.decode.splitter import Calling
from tokenloom_worker.text.formats.schemas import UnsupportedSchemaError
from tokenloom_worker.text.grammar.arguments import arguments_grammar
from tokenloom_worker.text.grammar.values import NUMBER_BOUNDS
from tokenloom_worker.text.json_text import read_object
from tokenloom_worker.text.json_text import write_json as literal

Part = dict[str, Any]

MAX_FORMAT_BYTES = 2**17
_BOUNDS = ("pattern", *NUMBER_BOUNDS)
_COMPOSITIONS = {"$ref", "allOf", "anyOf", "oneOf"}  # these can bring further properties
# One optional space after a separator is all the whitespace that a model can spend tokens on.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r"\n {0,40}"}  # for a model that was taught to indent


def format_part(output_format: pb.OutputFormat) -> Part:
    field = output_format.WhichOneof("kind")
    assert field
    if output_format.ByteSize() > MAX_FORMAT_BYTES:
        raise invalid(field, f"may have {MAX_FORMAT_BYTES} bytes")
    if field == "json_schema":
        return _json(read_object(output_format.json_schema, field))
    if field == "choice":
        if not (texts := output_format.choice.texts):
            raise invalid(field, "must have at least one entry")
        lark = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, texts))}"
    elif field == "regex":
        lark = f"start: /{regex_to_lark(output_format.regex, 'dw') or '(?:)'}/"
    else:
        try:
            lark = any_to_lark(output_format.grammar)
        except Exception as error:  # the converter raises plain exceptions
            raise invalid(field, f"is neither Lark nor GBNF: {str(error)[:300]}") from error
    return {"lark_grammar": lark}


def arguments_part(
    tool: pb.Tool, index: int, required: bool, failures: int, calling: Calling
) -> Part:
    """A schema that is not strict is loosened for each time that it has failed to compile."""
    schema, options = _arguments_schema(tool, index, required, failures)
    syntax = calling.form.syntax
    if syntax and syntax.indented:
        options |= _INDENTED
    if not (syntax and syntax.arguments):
        return _json(schema, **options)
    types, options = calling.types[tool.name], _JSON_OPTIONS | options
    try:
        lark = arguments_grammar(schema, syntax.arguments, types, tool.strict, options)
    except UnsupportedSchemaError as error:
        if tool.strict:
            raise invalid(f"tools[{index}].parameters", f"cannot be enforced: {error}") from error
        lark = arguments_grammar({}, syntax.arguments, types, False, options)
    return {"lark_grammar": lark}


def _arguments_schema(
    tool: pb.Tool, index: int, required: bool, failures: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The schema to enforce, and llguidance's options for it."""
    # Where the model chose the call, a schema would only fix the order of the arguments.
    if failures > 1 or not (tool.strict or required):
        return {"type": "object"}, {}
    schema = tools.parameters_of(tool, index) | {"type": "object"}
    complete = isinstance(schema.get("properties"), dict) and not schema.keys() & _COMPOSITIONS
    if complete and not failures:
        schema = {"additionalProperties": False} | schema  # or a small model invents properties
    if tool.strict:
        return schema, {}
    return _without_bounds(schema) if failures else schema, {"lenient": True, "coerce_one_of": True}


def _without_bounds(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_bounds, value))
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in ("const", "enum") else _without_bounds(item)
        for key, item in value.items()
        if key not in _BOUNDS or isinstance(item, dict)  # a dict is a property of that name
    }


def _json(schema: dict[str, Any], **options: Any) -> Part:
    return {"json_schema": schema | {"x-guidance": _JSON_OPTIONS | options}}
