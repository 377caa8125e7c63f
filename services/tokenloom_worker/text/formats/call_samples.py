"""Works out a call's syntax from how known calls are written."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from tokenloom_worker.text.formats.pieces import COUNT, NAME, Cutter
from tokenloom_worker.text.formats.schemas import TYPES
from tokenloom_worker.text.formats.syntax import (
    JSON,
    PYTHON,
    Call,
    CallSyntax,
    Notation,
    Quoted,
    Tagged,
)

Writer = Callable[[Sequence[Call]], str]  # an answer with these calls and no text, or ""

# No template contains these words. The keys are sorted, since some templates sort them.
FIRST, SECOND = "qfirst", "qsecond"
_ARGUMENTS = {"qka": "qva", "qkb": 7531, "qkc": "qvc"}
_GAPS = re.compile("(.*?)qka(.+?)qva(.+?)qkb(.+?)7531(.+?)qkc(.+?)qvc(.*)", re.DOTALL)
_CDATA = "<![CDATA[", "]]>"
# A value of each type, and a pattern for its start. The name of a type may stand before it.
_VALUES: dict[str, tuple[Any, str]] = {
    "string": ("qva", "qva"),
    "integer": (7531, "7531"),
    "number": (7.5, r"7\.5"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "(?:null|None)(?!.*null)"),
    "array": (["qva"], r"\[.qva"),
    "object": ({"qva": 1}, r"\{.qva"),
}


def find_syntax(write: Writer, cutter: Cutter) -> CallSyntax | None:
    """The likeliest syntax. The caller must check that it reads what `write` writes."""
    opening, name, rest = write([(FIRST, _ARGUMENTS)]).partition(FIRST)
    if not (name and opening):
        return None
    form: Quoted | Tagged | None = None
    if not (span := _json_span(rest)):
        if not (found := _keyed_arguments(write, rest, cutter)):
            return None
        form, span = found
    written, closing = rest[span[0] : span[1]], rest[span[1] :]
    between = None
    parts = write([(FIRST, _ARGUMENTS), (SECOND, _ARGUMENTS)]).split(written)
    if len(parts) == 3 and SECOND in parts[1]:
        between, closing = parts[1].partition(SECOND)[0], parts[2]

    def general(text: str) -> str:
        return cutter.with_counts(text.replace(FIRST, NAME).replace(SECOND, NAME))

    return CallSyntax(
        opening=general(opening),
        after_name=general(rest[: span[0]]),
        arguments=form,
        between=between and general(between),
        closing=general(closing).partition(NAME)[0],
        indented=form is None and "\n" in written,
    )


def _json_span(text: str) -> tuple[int, int] | None:
    for brace in re.finditer(r"\{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        if value == _ARGUMENTS:
            return brace.start(), end
    return None


def _keyed_arguments(
    write: Writer, text: str, cutter: Cutter
) -> tuple[Quoted | Tagged, tuple[int, int]] | None:
    """The form of the arguments in `text`, which follows a name, and where they are in it."""
    if not (gaps := _GAPS.fullmatch(text)):
        return None
    before, string_assign, after_string, assign, after_number, _, after_last = gaps.groups()
    nested = write([(FIRST, {"qkb": ["qva", {"qkc": 1}], "qka": 1})])
    sorts_keys = nested.find("qka") < nested.find("qkb")

    if after_string != after_number:
        quote = after_string.removesuffix(after_number)
        end = after_last.removeprefix(quote)[:1]
        quoted = string_assign == assign + quote and after_number.strip() == ","
        if not (quoted and assign.strip() in (":", "=") and end in (")", "}")):
            return None
        notation = Notation(quote, bare_keys="{qkc" in nested, sorts_keys=sorts_keys)
        span = len(before), gaps.start(7) + len(quote) + 1
        return Quoted(assign=assign, end=end, notation=notation), span

    shared = cutter.common_start(after_string, after_last)
    value_end = shared[: max(cutter.tag_ends(shared), default=0)]
    end = cutter.through_first_tag(after_last[len(value_end) :])
    bare = write([(FIRST, {})]).partition(FIRST)[2]
    after_name = cutter.common_start(before, bare).rstrip()
    empty = cutter.through_first_tag(bare[len(after_name) :])
    if not (value_end and end):
        return None
    if empty.strip() != end.strip():  # the template cannot print a call without arguments
        after_name, empty = before.removesuffix(after_string[len(value_end) :]), end
    assigns = dict.fromkeys(TYPES, assign) | {"string": string_assign}
    for kind, (value, start) in _VALUES.items() if assign != string_assign else ():
        if own := re.search(f"qka(.+?)(?:{start})", write([(FIRST, {"qka": value})]), re.DOTALL):
            assigns[kind] = own[1] if len(own[1]) < 2 * len(assign) else assign
    tagged = Tagged(
        first=before[len(after_name) :],
        separator=after_string[len(value_end) :],
        assigns=assigns,
        value_end=value_end,
        end=end,
        empty=empty,
        wrapper=_CDATA if _CDATA[0] in write([(FIRST, {"qka": "<&\n"})]) else ("", ""),
        notation=PYTHON if "'qva'" in nested else JSON,
    )
    if COUNT in cutter.with_counts(tagged.separator):  # numbered arguments
        return None
    return tagged, (len(after_name), gaps.start(7) + len(value_end) + len(end))
