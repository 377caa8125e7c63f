"""The texts that stand around the name and the arguments of a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom_worker.text.formats.pieces import COUNT, ID, NAME
from tokenloom_worker.text.formats.schemas import type_of
from tokenloom_worker.text.json_text import write_json

Call = tuple[str, Any]  # a name, and arguments


@dataclass(frozen=True)
class Notation:
    """How values are written. Lists, numbers and constants are as in JSON or Python."""

    quote: str
    bare_keys: bool = False
    sorts_keys: bool = False

    @property
    def escapes(self) -> bool:
        """Whether backslash escapes apply. Between other quotes, every character is literal."""
        return self.quote in ('"', "'")

    def write(self, value: Any) -> str:
        if isinstance(value, str) and not self.escapes:
            return self.quote + value + self.quote
        if isinstance(value, list):
            return f"[{', '.join(map(self.write, value))}]"
        if isinstance(value, dict):
            keys = (key if self.bare_keys else self.write(key) for key in value)
            members = map("{}:{}".format, keys, map(self.write, value.values()))
            return f"{{{', '.join(members)}}}"
        return write_json(value)


JSON, PYTHON = Notation('"'), Notation("'")


@dataclass(frozen=True, kw_only=True)
class Quoted:
    """Arguments such as `city="Oslo", days=2)`."""

    assign: str
    end: str
    notation: Notation

    def write(self, arguments: Mapping[str, Any]) -> str:
        members = (key + self.assign + self.notation.write(v) for key, v in arguments.items())
        return ", ".join(members) + self.end


@dataclass(frozen=True, kw_only=True)
class Tagged:
    """Arguments such as `<arg city>Oslo</arg><arg days>2</arg></call>`. A string has no quotes."""

    first: str  # before the first key
    separator: str  # before each later key
    assigns: Mapping[str, str]  # between a key and its value, by the value's type
    value_end: str
    end: str
    empty: str  # the whole text of a call's arguments, if it has none
    notation: Notation  # of the values that are not strings
    wrapper: tuple[str, str] = ("", "")  # may stand around a string, as XML's CDATA does

    @property
    def names_types(self) -> bool:
        """Whether the syntax gives types. If not, only the schema tells "7" from 7."""
        return self.assigns["string"] != self.assigns["integer"]

    def write(self, arguments: Mapping[str, Any]) -> str:
        members = [
            key + self.assigns[type_of(v)] + (v if isinstance(v, str) else write_json(v))
            for key, v in arguments.items()
        ]
        text = self.separator.join(member + self.value_end for member in members)
        return self.first + text + self.end if members else self.empty


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """An answer's calls are: opening call (between call)* closing.

    A call is: its name, after_name, its arguments. The texts may hold NAME, ID and COUNT.
    """

    opening: str
    after_name: str
    arguments: Quoted | Tagged | None = None  # None: a JSON object
    between: str | None  # None: one call an answer
    closing: str
    indented: bool = False  # the JSON has line breaks

    def write(self, calls: Sequence[Call]) -> str:
        parts = []
        for index, (name, arguments) in enumerate(calls):
            again = self.closing + self.opening if self.between is None else self.between
            head = (again if index else self.opening) + NAME + self.after_name
            slots = {NAME: name, ID: f"call{index:05}", COUNT: str(index)}
            parts.append(head.translate(str.maketrans(slots)))
            own = self.arguments if isinstance(arguments, dict) else None
            parts.append(own.write(arguments) if own else write_json(arguments))
        return "".join(parts) + self.closing.translate(str.maketrans(slots))

    def texts(self) -> list[str]:
        texts = [self.opening, self.after_name, self.between or "", self.closing]
        if isinstance(form := self.arguments, Tagged):
            texts += [form.first, form.separator, form.value_end, *form.assigns.values()]
        return [*texts, form.end, form.notation.quote] if form else texts
