"""The page of request fields, from the routes' bodies and the tables of parameters and refusals.

A field's meaning is the docstring below it. A sampling parameter's is its comment in the proto.
"""

import json
import re
from collections import defaultdict
from typing import get_args
from unittest.mock import Mock

from pydantic import BaseModel

from harness.cluster import ROOT
from tokenloom.internal.parameters import TABLE
from tokenloom_gateway.dialects.common.requests import unsupported
from tokenloom_gateway.dialects.common.requests.fields import ALL_TOKENS, SamplingBody
from tokenloom_gateway.dialects.common.requests.unknown import attributes_of
from tokenloom_gateway.server.dialects import Dialects
from tools.reference.docstrings import attribute_docstrings
from tools.reference.markdown import code, link, span, table

_INTRODUCTION = """\
To see whether a route takes a field, look under that route. A field that is not there is
[refused](#refused) or [ignored](#ignored). [Fields](../fields.md) explains those rules.
A gateway's `/openapi.json` describes nested objects, and the replies."""
_SHARED = "Shared fields"
_SHARED_TEXT = """\
A route takes these if its section says so. A sampling parameter that you leave out has the
[checkpoint's default](../models.md#defaults). An [outside engine](../upstream.md) may refuse some
of these fields."""
_REFUSED = """\
These fields get a 400 with the code `unsupported_parameter`, unless their value asks for nothing.
TGI's `/generate` ignores them instead."""
_REFUSED_ELSEWHERE = "These are refused in the same way on any route that does not list them:"
_IGNORED = """\
Every other field is ignored, and the reply names it in the header
[`x-tokenloom-ignored`](../fields.md#ignored). These values describe what tokenloom does anyway,
so they are not named:"""
_HEADINGS = ("Field", "Type", "Default", "Meaning")


def page():
    routes = _routes_by_body()
    headings = {SamplingBody: _SHARED} | {body: max(p, key=_rank) for body, p in routes.items()}
    yield "# Request fields"
    yield _INTRODUCTION
    yield "Routes: " + ", ".join(link(headings[body], code(headings[body])) for body in routes)
    yield f"## {_SHARED}"
    yield _SHARED_TEXT
    yield table(_HEADINGS, _rows(SamplingBody))
    for body, paths in routes.items():
        yield from _section(body, paths, headings)
    yield "## Refused"
    yield _REFUSED
    refused = {*unsupported.HARMLESS_VALUES, *unsupported.HARMLESS_WHEN_EMPTY}
    honoured = {name for body in routes for name in attributes_of(body)}
    yield table(("Field", "Passes with", "Use instead"), map(_refusal, sorted(refused - honoured)))
    yield f"{_REFUSED_ELSEWHERE} {code(*sorted(refused & honoured))}."
    yield "## Ignored"
    yield _IGNORED
    hints = unsupported.NEUTRAL_HINTS.items()
    yield table(("Field", "Value"), ((code(name), _json(*values)) for name, values in hints))


def _rank(path):
    """A section is named after its body's main route."""
    return path.startswith("/v1/"), path != "/", -len(path) if path.startswith("/v1/") else 0


def _routes_by_body():
    """The paths that take each class of JSON body."""
    classes = {c.__name__: c for c in _subclasses(BaseModel) if "tokenloom_gateway" in c.__module__}
    routes = defaultdict(list)
    for router in Dialects(Mock(), Mock(), ping_seconds=0).routers:
        for route in router.routes:
            content = (route.openapi_extra or {}).get("requestBody", {}).get("content", {})
            if schema := content.get("application/json", {}).get("schema"):
                for each in schema.get("anyOf", [schema]):  # a route may take several
                    name = each.get("title") or each["$ref"].rpartition("/")[2]
                    routes[classes[name]].append(route.path)
    return routes


def _subclasses(cls):
    return [each for child in cls.__subclasses__() for each in (child, *_subclasses(child))]


def _section(body, paths, headings):
    yield f"## {headings[body]}"
    if others := [path for path in paths if path != headings[body]]:
        yield f"Also: {code(*others)}."
    inherited = []
    if parent := next((base for base in body.__mro__[1:] if base in headings), None):
        what = "the shared fields" if parent is SamplingBody else f"those of `{headings[parent]}`"
        yield f"Takes {link(headings[parent], what)}, and these:"
        inherited = list(_rows(parent))
    yield table(_HEADINGS, (row for row in _rows(body) if row not in inherited))


def _rows(body, prefix=""):
    """An object's own fields get rows too, if any of them has a docstring."""
    schema, meanings = body.model_json_schema(), attribute_docstrings(body)
    for attribute, field in body.model_fields.items():
        name, *aliases = (n for n, of in attributes_of(body).items() if of == attribute)
        kinds = (field.annotation, *get_args(field.annotation))
        if nested := next(filter(_has_docstrings, kinds), None):
            yield from _rows(nested, f"{prefix}{name}.")
            continue
        shape = schema["properties"][name]
        kind = " or ".join(_kinds(shape, schema.get("$defs", {})))
        meaning = meanings.get(attribute) or field.description or ""
        if name in TABLE:
            meaning = meaning or _comment_in_proto(name)
            kind += f", {span(*TABLE[name].bounds)}" if TABLE[name].bounds else ""
        if aliases:
            meaning = f"{meaning} Also spelt {code(*aliases)}.".lstrip()
        default = shape.get("default")
        default = "" if default is None or isinstance(default, dict | list) else _json(default)
        yield code(prefix + name), kind, "required" if field.is_required() else default, meaning


def _has_docstrings(kind):
    return isinstance(kind, type) and issubclass(kind, BaseModel) and attribute_docstrings(kind)


def _kinds(shape, definitions):
    """A JSON schema's alternatives, in words."""
    if "$ref" in shape:
        return _kinds(definitions[shape["$ref"].rpartition("/")[2]], definitions)
    if members := shape.get("anyOf") or shape.get("oneOf"):
        return list(dict.fromkeys(k for member in members for k in _kinds(member, definitions)))
    if choices := [shape["const"]] if "const" in shape else shape.get("enum"):
        return list(map(_json, choices))
    low, high = shape.get("minimum", shape.get("ge")), shape.get("maximum", shape.get("le"))
    if bounds := span(low, None if high == ALL_TOKENS else high):
        return [f"{shape['type']}, {bounds}"]
    return {"null": [], "array": ["list"]}.get(kind := shape.get("type", "any"), [kind])


def _comment_in_proto(name):
    """Without the range that it begins with, which the page takes from the table."""
    proto = (ROOT / "protos/tokenloom/v1/generate.proto").read_text()
    message = proto.partition("\nmessage Parameters {\n")[2]
    comment = re.search(rf"((?:  //.*\n)+)  [^/].* {name} = ", message)[1]
    return re.sub(r"^[-\d.]+ to \d+[.;] ", "", " ".join(comment.replace("//", "").split()))


def _refusal(name):
    passes = _json(*unsupported.HARMLESS_VALUES.get(name) or [None])
    if name in unsupported.HARMLESS_WHEN_EMPTY:
        passes = "An empty value, 0 or false"
    return code(name), passes, unsupported.INSTEAD.get(name, "")


def _json(*values):
    return code(*map(json.dumps, values))
