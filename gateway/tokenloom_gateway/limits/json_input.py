"""Parses a caller's JSON, with a limit on values, which take far more memory than their text."""

import json
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom_gateway.limits.lanes import INLINE_BYTES

MAX_CONTAINERS = 2**17
MAX_VALUES = 2**19  # keys count too, and token ids do not
MAX_TOKEN_IDS = 2**21

_COUNTED_CHARS = 2**17  # at a time
_STRINGS_PER_CALL = 2**15

# The C parser holds the GIL from start to end, unless it calls Python hooks such as these.
_YIELDING_DECODER = json.JSONDecoder(
    parse_int=lambda text: int(text),
    parse_float=lambda text: float(text),
    object_hook=lambda fields: fields,
)
# There is no hook for strings, so a body with many strings needs the slower Python parser.
_PYTHON_DECODER: Any = json.JSONDecoder()
_PYTHON_DECODER.scan_once = py_make_scanner(_PYTHON_DECODER)


def loads(raw: bytes) -> Any:
    if len(raw) <= INLINE_BYTES:
        return json.loads(raw)
    text = raw.decode(json.detect_encoding(raw), "surrogatepass")  # as json.loads does
    few_strings = _count_strings(text) <= _STRINGS_PER_CALL
    return (_YIELDING_DECODER if few_strings else _PYTHON_DECODER).decode(text)


def too_many_values() -> TokenloomError:
    return _too_many(f"{MAX_VALUES} JSON keys and values, besides {MAX_TOKEN_IDS} token ids")


def _too_many(limit: str) -> TokenloomError:
    return Reason.REQUEST_TOO_LARGE.error(f"the request has more than the limit of {limit}")


def _count_strings(text: str) -> int:
    """Also refuses too many values, by counting the punctuation outside strings. Parses nothing."""
    quotes = containers = separators = 0
    backslash = ""  # a backslash that escapes the first character of the next piece
    for start in range(0, len(text), _COUNTED_CHARS):
        piece = (backslash + text[start : start + _COUNTED_CHARS]).replace("\\\\", "")
        backslash = "\\" if piece.endswith("\\") else ""
        parts = piece.replace('\\"', "").split('"')
        outside = "".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        containers += outside.count("[") + outside.count("{")
        separators += outside.count(",") + outside.count(":")
        if containers > MAX_CONTAINERS:
            raise _too_many(f"{MAX_CONTAINERS} JSON arrays and objects")
        if quotes > 2 * MAX_VALUES or separators > MAX_VALUES + MAX_TOKEN_IDS:
            raise too_many_values()
    return quotes // 2
