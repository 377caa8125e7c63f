"""Reads the JSON that requests carry as text, and writes JSON without ASCII escapes."""

import json
from typing import Any

import pydantic_core

from tokenloom.internal.rpc.failures import invalid

MAX_DEPTH = 64


def read_json(text: str, field: str) -> Any:
    try:  # unlike json.loads, this refuses NaN and lone surrogates
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" not in str(error):
            raise invalid(field, f"is not valid JSON: {error}") from error
    else:
        if _depth(value) <= MAX_DEPTH:
            return value
    raise invalid(field, f"nests more than {MAX_DEPTH} levels deep")


def read_object(text: str, field: str) -> dict[str, Any]:
    if not isinstance(value := read_json(text, field), dict):
        raise invalid(field, "must be a JSON object")
    return value


def write_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
