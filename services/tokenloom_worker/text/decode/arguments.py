"""Turns a call's arguments into JSON as they arrive. A grammar has ensured their syntax."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Protocol

from tokenloom import TokenloomError
from tokenloom_worker.text.decode.stops import undecided_from
from tokenloom_worker.text.formats.schemas import TYPES, UNLISTED, type_of
from tokenloom_worker.text.formats.syntax import Notation, Quoted, Tagged
from tokenloom_worker.text.json_text import read_json, write_json

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANTS |= {word: word for word in _CONSTANTS.values()}
_BARE_KEY = re.compile("[^:=]*")
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x([0-9a-fA-F]{2})|U(000[0-9a-fA-F]{5})|[^uxU])")
_UNESCAPED = {quote: re.compile(rf"[^\\{quote}]+") for quote in "\"'"}


class Reader(Protocol):
    rest: str | None  # what followed the arguments, once they have ended

    def push(self, text: str) -> str:
        """Returns the JSON that this text completes."""


def reader_for(form: Quoted | Tagged | None, types: Mapping[str, frozenset[str]]) -> Reader:
    if isinstance(form, Tagged):
        return _TaggedReader(form, types)
    return _ValueReader(form.notation, in_call=True) if form else _JsonReader()


class _JsonReader:
    def __init__(self) -> None:
        self.rest: str | None = None
        self._depth = 0
        self._in_string = self._escaped = False

    def push(self, text: str) -> str:
        for index, char in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = char == "\\", char != '"'
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    self.rest = text[index + 1 :]
                    return text[: index + 1]
        return text


class _ValueReader:
    """Reads one value. With `in_call`, it reads the members of an object that is already open."""

    def __init__(self, notation: Notation, in_call: bool = False) -> None:
        self.rest: str | None = None
        self._notation = notation
        self._quotes = "\"'" if notation.escapes else [notation.quote]
        self._in_call = self._at_key = in_call
        self._open = ["{"] if in_call else []  # brackets
        self._out = [*self._open]
        self._quote = ""  # of the string that is open
        self._held = ""
        self._ended = False

    def push(self, text: str) -> str:
        text, at = self._held + text, 0
        while at < len(text) and not self._ended:
            step = self._in_string if self._quote else self._between_strings
            if (taken := step(text, at)) is None:
                break
            at += taken
        self._held = text[at:]
        self.rest = self._held if self._ended else None
        out, self._out = self._out, []
        return "".join(out)

    def _between_strings(self, text: str, at: int) -> int | None:
        """Returns how many characters were read, or None to wait for more."""
        char = text[at]
        if char.isspace() and self._open:
            return self._put(char)
        if char in ")]}" and self._open:
            self._at_key = False
            return self._put("]" if self._open.pop() == "[" else "}", ends_value=True)
        bare_keys = self._notation.bare_keys or (self._in_call and len(self._open) == 1)
        for word in [*self._quotes, *(() if self._at_key else _CONSTANTS)]:
            if (start := text[at : at + len(word)]) == word and word in _CONSTANTS:
                return self._put(_CONSTANTS[word], len(word), ends_value=True)
            if start == word:
                self._quote, self._at_key = word, False
                return self._put('"', len(word))
            if word.startswith(start):
                return None
        if self._at_key and bare_keys:
            key = _BARE_KEY.match(text, at)
            if not key or key.end() == len(text):
                return None
            self._at_key = False
            return self._put(write_json(key[0].strip()), len(key[0]))
        if char in "[{":
            self._open.append(char)
        elif not self._open and char not in "0123456789+-.eE":  # a number has ended
            return self._put("", 0, ends_value=True)
        self._at_key = char in "{," and self._open[-1] == "{"
        return self._put(":" if char == "=" else char)

    def _in_string(self, text: str, at: int) -> int | None:
        quote = self._quote
        if text.startswith(quote, at):
            self._quote = ""
            return self._put('"', len(quote), ends_value=True)
        if not self._notation.escapes:
            if (end := text.find(quote, at)) < 0:
                end = undecided_from(text, [quote])
            return self._put(_escaped(text[at:end]), end - at) if end > at else None
        if plain := _UNESCAPED[quote].match(text, at):
            return self._put(_escaped(plain[0]), len(plain[0]))
        if not (escape := _ESCAPE.match(text, at)):
            return None
        if digits := escape[1] or escape[2]:
            return self._put(json.dumps(chr(int(digits, 16)))[1:-1], len(escape[0]))
        known = escape[0][1] in '"\\/bfnrtu'  # as in Python, any other escape keeps its backslash
        own = escape[0] if known else "'" if escape[0] == "\\'" else _escaped(escape[0])
        return self._put(own, len(escape[0]))

    def _put(self, piece: str, taken: int = 1, ends_value: bool = False) -> int:
        self._out.append(piece)
        self._ended = ends_value and not self._open
        return taken


class _TaggedReader:
    """Each state is a method that consumes the buffer, then returns the next state or None."""

    def __init__(self, form: Tagged, types: Mapping[str, frozenset[str]]) -> None:
        self.rest: str | None = None
        self._form, self._types = form, types
        self._value_end, self._stop = form.value_end, form.value_end.lstrip()
        befores = "|".join(re.escape(text.lstrip()) for text in (form.first, form.separator))
        assigns = "|".join(map(re.escape, dict.fromkeys(form.assigns.values())))
        end = re.escape(form.end.lstrip())
        self._next = re.compile(rf"\s*(?:{end}|(?:{befores})(.+?)({assigns}))", re.DOTALL)
        self._buffer = ""
        self._out = ["{"]
        self._comma = ""
        self._allowed = frozenset(TYPES)  # for the value that is being read
        self._undecided: list[str] = []
        self._value_reader = _ValueReader(form.notation)
        self._state: _State = self._key

    def push(self, text: str) -> str:
        self._buffer += text
        while following := self._state():
            self._state = following
        out, self._out = self._out, []
        return "".join(out)

    def _key(self) -> "_State | None":
        if not (match := self._next.match(self._buffer)):
            return None
        self._buffer = self._buffer[match.end() :]
        if match[1] is None:
            self._out.append("}")
            self.rest = self._buffer
            return None
        self._out.append(f"{self._comma}{write_json(match[1])}: ")
        self._comma = ", "
        self._allowed = self._types.get(match[1]) or self._types.get(UNLISTED, frozenset(TYPES))
        if self._form.names_types:
            self._allowed = frozenset(t for t in TYPES if self._form.assigns[t] == match[2])
        if "string" not in self._allowed:
            self._value_reader = _ValueReader(self._form.notation)
            return self._other_value
        return self._value_start

    def _value_start(self) -> "_State | None":
        start, end = self._form.wrapper
        if start != self._buffer[: len(start)] and start.startswith(self._buffer):
            return None
        wrapped = bool(start) and self._buffer.startswith(start)
        self._buffer = self._buffer.removeprefix(start)
        self._value_end = end * wrapped + self._form.value_end
        if len(self._allowed) > 1 and not wrapped:
            return self._string_or_other
        self._out.append('"')
        return self._string

    def _string(self) -> "_State | None":
        text, ended = self._take_value()
        self._out.append(_escaped(text) + '"' * ended)
        return self._key if ended else None

    def _other_value(self) -> "_State | None":
        """A string inside this value may hold the tag that ends values."""
        self._out.append(self._value_reader.push(self._buffer))
        self._buffer = self._value_reader.rest or ""
        return None if self._value_reader.rest is None else self._after_value

    def _after_value(self) -> "_State | None":
        return self._key if self._take_value()[1] else None

    def _string_or_other(self) -> "_State | None":
        piece, ended = self._take_value()
        self._undecided.append(piece)
        if not ended:
            return None
        text, self._undecided = "".join(self._undecided), []
        reader = _ValueReader(self._form.notation)
        other = reader.push(text.strip() + " ")
        try:
            kind = type_of(read_json(other, "arguments")) if reader.rest == " " else "string"
        except TokenloomError:
            kind = "string"
        self._out.append(other if kind != "string" and kind in self._allowed else write_json(text))
        return self._key

    def _take_value(self) -> tuple[str, bool]:
        """The text that surely belongs to the value, and whether the value has ended."""
        text, stop, rest = self._buffer.partition(self._stop)
        if stop:
            self._buffer = rest
            return text.removesuffix(self._value_end.removesuffix(stop)), True
        cut = undecided_from(text, [self._value_end, self._stop])
        self._buffer = text[cut:]
        return text[:cut], False


_State = Callable[[], "_State | None"]


def _escaped(text: str) -> str:
    return write_json(text)[1:-1]
