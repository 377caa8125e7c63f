"""Reads a checkpoint's `response_template`, which tells transformers how to parse an answer.

transformers' parser gives a call only once the call has ended, and gives no grammar. So we write
sample answers that fit the patterns, check them with that parser, and derive the format from them.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tokenloom_worker.text.formats.syntax import Call, Notation

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CLASSES = {"s": " ", "n": "\n", "t": "\t", "d": "0", "w": "a", "Z": "", "A": "", "b": ""}
_PART = re.compile(r"\(\?P<(\w+)>|\(\?(?:<?[=!]|:)|\\.|\[(?:\\.|[^\]])+\]|(?s:.)")
_REPEAT = re.compile(r"(?:[?*+]|\{\d*,?\d*\})[?+]?")


class ResponseTemplate:
    """Raises ValueError if transformers does not take `spec`."""

    def __init__(self, spec: Any) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser: Callable[[], Any] = partial(ResponseParser, spec, prefix="")
        self._parser()
        self._fields: dict[str, dict[str, Any]] = spec["fields"]

    def reasoning_markers(self) -> tuple[str, str] | None:
        field = next((self._fields[name] for name in _REASONING_FIELDS if name in self._fields), {})
        start, end = (_edge(field, side).strip() for side in ("open", "close"))
        return (start, end) if start and end else None

    def text_markers(self) -> tuple[str, str]:
        """Empty if the text is whatever no other field takes."""
        field = self._fields.get("content", {})
        start = _edge(field, "open").lstrip()
        return start, _edge(field, "close").strip() if start else ""

    def has_calls(self) -> bool:
        return "tool_calls" in self._fields

    def reads(self, text: str, calls: Sequence[Call]) -> bool:
        """Whether transformers finds these calls in `text`. Without schemas, types may differ."""
        try:
            parser = self._parser()
            parser.feed(text)
            found = parser.finalize()[0]["tool_calls"]
            functions = [call["function"] for call in _flat(found)]
            names = [(function["name"], set(function["arguments"])) for function in functions]
        except (LookupError, TypeError, ValueError):
            return False
        return names == [(name, set(arguments)) for name, arguments in calls]

    def write(self, calls: Sequence[Call]) -> str:
        """Empty if no answer with these calls can be made up."""
        field = self._fields.get("tool_calls", {})
        whole = field.get("transform_each") or field.get("content") == "python-call-list"
        groups = [calls] if whole else [[call] for call in calls]
        text = "".join(
            _edge(field, "open", name=group[0][0]) + _body(field, group) + _edge(field, "close")
            for group in groups
        )
        return text if self.reads(text, calls) else ""


def _body(field: dict[str, Any], calls: Sequence[Call]) -> str:
    options, (_, arguments) = field.get("content_args", {}), calls[0]
    if field.get("content") == "python-call-list":
        listed = (
            f"{name}({', '.join(f'{key}={value!r}' for key, value in own.items())})"
            for name, own in calls
        )
        return f"[{', '.join(listed)}]"
    if field.get("content") == "xml-inline":
        pattern = options.get("tag_pattern", "")
        return "".join(
            example(pattern, key=key, value=value if isinstance(value, str) else json.dumps(value))
            for key, value in arguments.items()
        )
    if delimiters := options.get("string_delims"):
        return Notation(delimiters[0][0], options.get("unquoted_keys", False)).write(arguments)
    function = (field.get("transform") or {}).get("function", "{content}")
    if isinstance(function, dict) and function.get("arguments") == "{content}":
        return json.dumps(arguments)
    keys = [
        str(function.get(key)).strip("{}").rpartition(".")[2] if isinstance(function, dict) else key
        for key in ("name", "arguments")
    ]
    objects = [dict(zip(keys, call, strict=True)) for call in calls]
    return json.dumps(objects if field.get("transform_each") else objects[0])


def _edge(field: dict[str, Any], side: str, **groups: str) -> str:
    given = field.get(side, "")
    literal: str = given[0] if isinstance(given, list) else given
    return literal or example(field.get(f"{side}_pattern", ""), **groups)


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        yield from (item for part in value for item in _flat(part))
    else:
        yield value


def example(pattern: str, **groups: str) -> str:
    """A short text that fits a simple pattern, with these texts for its named groups."""
    # For each group that is open: its opening, its name, and the text of each of its choices.
    stack: list[tuple[str, str, list[str]]] = [("", "", [""])]
    at = 0
    while part := _PART.match(pattern, at):
        at, text = part.end(), part[0]
        if text[0] == "(":
            stack.append((text, part[1], [""]))
            continue
        if text == "|":
            stack[-1][2].append("")
            continue
        if text == ")":
            opening, name, choices = stack.pop()
            text = "" if opening[-1] in "=!" else groups.get(name, choices[0])
        elif text[0] == "\\":
            text = _CLASSES.get(text[1], text[1])
        elif text[0] == "[":
            text = next(filter(re.compile(text).match, "a0 \n" + text), "")
        elif text in "^$":
            text = ""
        if repeat := _REPEAT.match(pattern, at):
            at, needed = repeat.end(), any(wanted in text for wanted in groups.values())
            times = re.match(r"\{(\d+)", repeat[0])
            text *= int(times[1]) if times else repeat[0][0] == "+" or needed
        stack[-1][2][-1] += text
    return stack[0][2][0]
