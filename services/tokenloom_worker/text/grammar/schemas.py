"""Rewrites a JSON Schema that llguidance refuses, as zod and pydantic often write one."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]
# Returns the compiler's error for a schema, or "".
Trial = Callable[[Schema], str]

ENFORCED_FORMATS = (
    *("date", "date-time", "duration", "time"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
UNENFORCED_KEYWORDS = (
    *("contains", "maxContains", "minContains", "uniqueItems", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("propertyNames", "unevaluatedProperties"),
    *("if", "then", "else", "not", "$dynamicAnchor", "$dynamicRef", "$recursiveRef"),
)

_ANY_STRING_FORMATS = ("binary", "password", "path")
_UUID_FORMATS = tuple(f"uuid{version}" for version in range(1, 9))
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_ANYTHING: tuple[Any, ...] = ({}, True)
# The values with which a keyword constrains nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "not": (False,),
    "propertyNames": (*_ANYTHING, {"type": "string"}),
    "unevaluatedItems": _ANYTHING,
    "unevaluatedProperties": _ANYTHING,
    "uniqueItems": (False,),
}
# A keyword does nothing without one of these beside it.
_PARTNERS = {
    "else": ("if",),
    "if": ("then", "else"),
    "maxContains": ("contains",),
    "minContains": ("contains",),
    "then": ("if",),
}
# Whether llguidance accepts one of these keywords depends on its value.
_TRIED_KEYWORDS = (
    *("pattern", "patternProperties", "maxProperties", "minProperties"),
    *("exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf"),
)
_MAPS = ("$defs", "definitions", "patternProperties", "properties")
_SINGLES_OR_LISTS = (
    *("additionalItems", "additionalProperties", "items", "prefixItems"),
    *("allOf", "anyOf", "oneOf"),
)


def simplify(root: Schema) -> None:
    """Rewrites the schema in place. It allows the same answers afterwards."""
    for schema in _subschemas(root):
        for keyword in schema.keys() & _IDLE:
            if schema[keyword] in _IDLE[keyword]:
                del schema[keyword]
        for keyword in [k for k in _PARTNERS if not schema.keys() & _PARTNERS[k]]:
            schema.pop(keyword, None)
        _simplify_format(schema)
        if "anyOf" not in schema and _is_tagged_union(schema, root):
            schema["anyOf"] = schema.pop("oneOf")
        # Members keep their places, since a $ref may point at one by its index.
        for holder, key in _places(schema):
            if isinstance(holder[key], dict) and holder[key].get("not") in _ANYTHING:
                holder[key] = False


def loosen(root: Schema, trial: Trial | None = None) -> list[str]:
    """Removes in place, and returns, the keywords that cannot be enforced.

    Without `trial`, it finds only the keywords that never can be.
    """
    skipped: set[str] = set()
    for schema in _subschemas(root):
        beyond = [keyword for keyword in UNENFORCED_KEYWORDS if keyword in schema]
        if _has_unenforced_format(schema):
            beyond.append("format")
        for keyword in _TRIED_KEYWORDS:
            if trial and keyword in schema and trial(_alone(schema, keyword)):
                beyond.append(keyword)
        for keyword in beyond:
            del schema[keyword]
        skipped.update(beyond)
    unions = [schema for schema in _subschemas(root) if "oneOf" in schema]
    if trial and unions and "oneOf" in trial(root):  # llguidance cannot prove the members exclusive
        for schema in unions:
            schema.setdefault("anyOf", schema.pop("oneOf"))
        skipped.add("oneOf")
    return sorted(skipped)


def _simplify_format(schema: Schema) -> None:
    if not _has_unenforced_format(schema):
        return
    if (name := schema["format"]) in _UUID_FORMATS:
        schema.setdefault("pattern", _UUID.replace("VERSION", name[-1]))
    # zod spells each of its own formats out as a pattern.
    if name in _ANY_STRING_FORMATS or "pattern" in schema:
        del schema["format"]


def _has_unenforced_format(schema: Schema) -> bool:
    kinds = schema.get("type", "string")  # on a number, "int32" and the like are only notes
    may_be_text = "string" in kinds if isinstance(kinds, list) else kinds == "string"
    return may_be_text and "format" in schema and schema["format"] not in ENFORCED_FORMATS


def _is_tagged_union(schema: Schema, root: Schema) -> bool:
    """pydantic's discriminated union. No value fits two members, so oneOf means anyOf."""
    values: list[Any] = []
    try:
        tag = schema["discriminator"]["propertyName"]
        for member in schema["oneOf"]:
            name = member.get("$ref", "").removeprefix("#/$defs/")
            target = root["$defs"][name] if name else member
            if tag not in target["required"]:
                return False
            values += target["properties"][tag].get("enum") or [target["properties"][tag]["const"]]
        return len(set(values)) == len(values)
    except (AttributeError, LookupError, TypeError):  # it has some other shape
        return False


def _alone(schema: Schema, keyword: str) -> Schema:
    """A schema with the keyword, and only what else decides whether the keyword compiles."""
    alone = {name: schema[name] for name in (keyword, "type", "required") if name in schema}
    for name in ("properties", "patternProperties"):
        if isinstance(schema.get(name), dict) and name in (keyword, "properties"):
            alone[name] = dict.fromkeys(schema[name], True)
    return alone


def _subschemas(schema: Schema) -> Iterator[Schema]:
    """Parents first. The caller may change a parent before its children are looked for."""
    yield schema
    for holder, key in _places(schema):
        if isinstance(holder[key], dict):
            yield from _subschemas(holder[key])


def _places(schema: Schema) -> Iterator[tuple[Any, Any]]:
    """The container and key of each schema that is directly inside `schema`."""
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            yield from ((value, name) for name in value)
        elif keyword in _SINGLES_OR_LISTS and isinstance(value, list):
            yield from ((value, index) for index in range(len(value)))
        elif keyword in _SINGLES_OR_LISTS:
            yield schema, keyword
