"""Reads a request's JSON body into a pydantic model, or names what is wrong with it."""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import pydantic

from tokenloom._rpc.failures import invalid, quoted

MAX_DEPTH = 128
MAX_FIELDS = 256

Body = TypeVar("Body", bound=pydantic.BaseModel)
Location = Sequence[str | int]

_SURROGATE = re.compile("[\ud800-\udfff]")


def read_object(raw: bytes) -> dict[str, Any]:
    """Whatever the content type says. A null field is an absent one."""
    try:
        body = json.loads(raw)
    except ValueError as error:
        raise invalid("body", f"is not valid JSON: {error}", "invalid_json") from error
    except RecursionError as error:
        raise invalid("body", f"nests more than {MAX_DEPTH} levels deep") from error
    if not isinstance(body, dict):
        raise invalid("body", "must be a JSON object")
    if len(body) > MAX_FIELDS:
        raise invalid("body", f"may have {MAX_FIELDS} fields, not {len(body)}")
    _check_values(body, ())
    return {key: value for key, value in body.items() if value is not None}


def validate(model: type[Body], body: dict[str, Any]) -> Body:
    try:
        return model.model_validate(body)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
        if first["type"] == "missing":
            problem = "is required"
        elif not problem[0].islower():
            problem = f"is not valid: {problem}"
        raise invalid(_path(first["loc"]), problem) from error


def _check_values(value: Any, location: Location) -> None:
    if len(location) >= MAX_DEPTH:
        raise invalid(_path(location[:1]), f"nests more than {MAX_DEPTH} levels deep")
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            _check_values(item, (*location, key))
        elif isinstance(item, str) and (match := _SURROGATE.search(item)):
            problem = f"holds the lone surrogate {match[0]!a}, which is half of a character"
            raise invalid(_path((*location, key)), problem)


def _path(location: Location) -> str:
    def step(key: str | int) -> str:
        if isinstance(key, int):
            return f"[{key}]"
        return f".{key}" if re.fullmatch(r"\w{1,64}", key, re.ASCII) else f"[{quoted(key)}]"

    return "".join(step(key) for key in location[:8] if key != "[key]").lstrip(".") or "body"
