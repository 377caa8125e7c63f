"""Turns the bytes of a keys file into keys, or into an error that gives the line."""

import difflib
import re
import unicodedata
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import ErrorDetails

from tokenloom_gateway.keys.key import Key, digest_of
from tokenloom_service.document import Document, DocumentError

_MAX_NAME_CHARS = 128
_SHAPE = "the file must hold `keys:` and a list, whose entries each begin with `- name:`"


def _checked_name(name: str) -> str:
    if not 0 < len(name) <= _MAX_NAME_CHARS or "Cc" in map(unicodedata.category, name):
        raise ValueError(f"must be one line of 1 to {_MAX_NAME_CHARS} printable characters")
    return name


def _checked_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("must be printable ASCII with no spaces, and not blank")
    if re.fullmatch(r"\$\{.*\}", key):  # anyone could guess it
        raise ValueError("must be the key itself: variables are not expanded")
    return key


def _listed(models: Any) -> Any:
    return models.split(",") if isinstance(models, str) else models


_Limit = Annotated[int, Field(ge=1, le=2**53)]
_Models = Annotated[
    list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed), Field(min_length=1)
]


class _Entry(pydantic.BaseModel, extra="forbid", str_strip_whitespace=True):
    name: Annotated[str, AfterValidator(_checked_name)]
    key: Annotated[str, AfterValidator(_checked_key)]
    # A limit may be left out, but not left blank: that is more often a slip than "no limit".
    models: _Models = []
    max_concurrent: _Limit = 0
    tokens_per_minute: _Limit = 0
    min_priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0

    def to_key(self) -> Key:
        return Key(
            caller=f"name:{self.name}",
            name=self.name,
            models=tuple(sorted(set(self.models))) or None,
            max_concurrent=self.max_concurrent or None,
            tokens_per_minute=self.tokens_per_minute or None,
            min_priority=self.min_priority,
        )


class _File(pydantic.BaseModel, extra="forbid"):
    keys: list[_Entry]


def parse(data: bytes) -> dict[str, Key]:
    """The keys by their digests. Raises DocumentError."""
    document = Document(data)
    if document.value is None:
        raise DocumentError(1, "the file is empty. To let nobody in, write `keys: []`")
    try:
        entries = _File.model_validate(document.value).keys
    except pydantic.ValidationError as invalid:
        # A misspelt field explains a missing one.
        error = min(invalid.errors(), key=lambda error: error["type"] == "missing")
        raise DocumentError(document.line_of(error["loc"]), _cause(error)) from None
    _check_together(entries, document)
    return {digest_of(entry.key): entry.to_key() for entry in entries}


def _check_together(entries: list[_Entry], document: Document) -> None:
    def line(index: int, field: str) -> int:
        return document.line_of(("keys", index, field))

    first_with_key: dict[str, int] = {}
    first_with_name: dict[str, int] = {}
    for index, entry in enumerate(entries):
        if (first := first_with_key.setdefault(entry.key, index)) != index:
            raise DocumentError(line(index, "key"), f"key is also on line {line(first, 'key')}")
        first = first_with_name.setdefault(entry.name, index)
        if entries[first].to_key() != entry.to_key():
            cause = f"name is also on line {line(first, 'name')}, with other models or limits"
            raise DocumentError(line(index, "name"), f"{cause}. Keys that share a name share those")
    for name, index in first_with_name.items():
        if name in first_with_key:
            raise DocumentError(line(index, "name"), "name must not be a key, since logs show it")


def _cause(error: ErrorDetails) -> str:
    """Quotes nothing from the file, not even an unknown field: a typo can put a key anywhere."""
    kind, path = error["type"], error["loc"]
    if len(path) < 3:
        blank = path == ("keys",) and error["input"] is None
        return "keys is blank. To let nobody in, write `keys: []`" if blank else _SHAPE
    field = str(path[2])
    if kind in ("extra_forbidden", "invalid_key"):
        if close := difflib.get_close_matches(field.lower(), _Entry.model_fields, n=1):
            return f"unknown field: did you mean {close[0]}?"
        return f"unknown field: an entry may have {', '.join(_Entry.model_fields)}"
    if kind == "missing":
        return f"this entry has no {field}"
    if kind == "value_error":
        return f"{field} {error['ctx']['error']}"
    if field in ("name", "key"):
        return f"{field} must be one piece of text, in quotes if it begins with a symbol"
    expected = {"models": "a name or a list of names", "min_priority": "a whole number of 32 bits"}
    hint = "" if field == "min_priority" else ". For no limit, leave the field out"
    return f"{field} must be {expected.get(field, 'a whole number, at least 1')}{hint}"
