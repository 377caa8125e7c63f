"""Finds the fields of a body that its model does not declare."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel

from tokenloom_gateway.dialects.common.images.content import Parts

_TEXT_PART_FIELDS = ("type", "text", "tool_name")
_TYPO_SIMILARITY = 0.88


@cache
def attributes_of(model: type[BaseModel]) -> Mapping[str, str]:
    """From each name that a body may use, to the model's attribute."""
    attributes: dict[str, str] = {}
    for attribute, field in model.model_fields.items():
        names: Any = getattr(field.validation_alias, "choices", [field.validation_alias])
        attributes |= {name or attribute: attribute for name in names}
    return attributes


def unknown_fields(parsed: Any, given: Any, path: str = "") -> Iterator[str]:
    """Walks what was validated beside what was sent. "[]" stands for any index."""
    if isinstance(parsed, BaseModel) and isinstance(given, dict):
        attributes, prefix = attributes_of(type(parsed)), f"{path}." if path else ""
        keeps_extras = parsed.model_config.get("extra") == "allow"
        for name, value in given.items():
            if name not in attributes:
                if value is not None and not keeps_extras:
                    yield prefix + name
            elif isinstance(value, dict | list):
                yield from unknown_fields(getattr(parsed, attributes[name]), value, prefix + name)
    elif isinstance(parsed, str) and isinstance(given, list):  # text parts, which were joined
        for part in given:
            for name, value in part.items() if isinstance(part, dict) else ():
                if name not in _TEXT_PART_FIELDS and name != part.get("type") and value is not None:
                    yield f"{path}[].{name}"
    elif isinstance(parsed, Parts):
        yield from (f"{path}[].{name}" for name in parsed.ignored)
    elif _are_models(parsed) and isinstance(given, list) and len(parsed) == len(given):
        for item, given_item in zip(parsed, given, strict=True):
            yield from unknown_fields(item, given_item, f"{path}[]")


def _are_models(parsed: Any) -> bool:
    return isinstance(parsed, list) and bool(parsed) and isinstance(parsed[0], BaseModel)


def misspelling_of(field: str, given: Collection[str]) -> str:
    """The given name that was probably meant to be `field`, or ""."""
    by_letters = {_letters(name): name for name in given if name.isprintable() and len(name) < 40}
    close = difflib.get_close_matches(_letters(field), by_letters, 1, _TYPO_SIMILARITY)
    return by_letters[close[0]] if close else ""


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
