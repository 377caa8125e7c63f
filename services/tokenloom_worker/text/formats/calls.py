"""A way to write tool calls, as the grammar and the splitter need it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.chat.templating.templates import Turn
from tokenloom_worker.text.formats.pieces import COUNT, ID, NAME, Cutter
from tokenloom_worker.text.formats.syntax import CallSyntax
from tokenloom_worker.text.json_text import write_json

_GAP = "\ue003"  # an optional line break
_ID, _COUNT = "[A-Za-z0-9_.:-]{1,64}", "[0-9]{1,6}"
_IN_LARK = {NAME: '"NAME"', ID: f"/{_ID}/", COUNT: f"/{_COUNT}/", _GAP: r'"\n"?'}
_IN_REGEX = {NAME: tools.NAME, ID: _ID, COUNT: _COUNT, _GAP: "\n?"}
_SHORTEST_BARE_TRIGGER = 8
_NAME_THEN_JSON = re.compile(
    rf'"name"\s*:\s*"({tools.NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """An answer's calls are written as: trigger lead call (between call)* tail.

    A call is: head arguments close. All these fields but the trigger are Lark expressions.
    NAME in a head stands for the tool's name.
    """

    name: str
    trigger: str  # empty: the answer is a call if it starts like a call
    lead: str = ""
    head: str
    close: str = ""
    between: str | None  # None: one call an answer
    tail: str = ""
    head_pattern: re.Pattern[str] = _NAME_THEN_JSON  # finds the name, and ends at the arguments
    markers: tuple[str, ...]  # the format's parts that may be, or hold, control tokens
    rendered: str = ""  # a pattern for how the format's templates print the call f(x=1)
    reshape: Callable[[list[Turn]], list[Turn]] = list
    # The rest is for a format that is made from a syntax. Its trigger may hold the slot NAME.
    syntax: CallSyntax | None = None
    other_triggers: tuple[str, ...] = ()
    first_triggers: tuple[str, ...] = ()  # these count only at the start of a message


def openings(form: CallFormat, names: Sequence[str]) -> list[str]:
    """The texts with which calls begin, without the white space that JSON allows."""
    if NAME in form.trigger:
        return [form.trigger.replace(NAME, name) for name in names]
    if form.trigger:
        return [form.trigger, *form.other_triggers]
    return [form.markers[0], *(head for name in names for head in untriggered_heads(name))]


def untriggered_heads(name: str) -> list[str]:
    return [
        f'{{{kind}"name":"{name}","{key}":'
        for kind in ("", '"type":"function",')
        for key in ("parameters", "arguments")
    ]


def format_of(syntax: CallSyntax, cutter: Cutter, others: Sequence[str] = ()) -> CallFormat:
    """`others` are the markers of reasoning and text. The trigger must differ from them."""
    trigger = _trigger(syntax, cutter, others)
    between = None if syntax.between is None else _with_gaps(syntax.between, cutter)
    befores = [syntax.opening, *([] if between is None else [between.lstrip()])]
    # The pattern may not match before the name is whole, and must leave the arguments.
    follows = r"(?=\{)" if not syntax.arguments else "" if syntax.after_name else r"(?=[^\w.:/-])"
    head = rf"\A\s*(?:{'|'.join(map(_regex, befores))})({tools.NAME}){_regex(syntax.after_name)}"
    tail = ""  # an end token may come at any point after the last arguments
    for piece in reversed(cutter.pieces(syntax.closing)):
        tail = f"({_lark(piece)} {tail})?"
    return CallFormat(
        name=repr(syntax.write([("NAME", {"KEY": "VALUE"})])),
        trigger=trigger,
        lead="" if NAME in trigger else _lark(syntax.opening.removeprefix(trigger)),
        head=_lark(NAME + syntax.after_name),
        between=None if between is None else _lark(between) or '""',
        tail=tail,
        head_pattern=re.compile(head + follows),
        markers=tuple(syntax.texts()),
        syntax=syntax,
    )


def _trigger(syntax: CallSyntax, cutter: Cutter, others: Sequence[str]) -> str:
    """The shortest start of a call that text is unlikely to hold by chance."""
    fixed = re.split(f"[{ID}{COUNT}]", syntax.opening)[0]
    for end in cutter.tag_ends(fixed):
        if not any(fixed[:end] in other for other in others):
            return fixed[:end]
    if fixed != syntax.opening or (len(fixed) >= _SHORTEST_BARE_TRIGGER and fixed[0] in "<["):
        return fixed
    return fixed + NAME + syntax.after_name


def _with_gaps(text: str, cutter: Cutter) -> str:
    """Templates and their models often differ by a line break between two calls."""
    before_a_tag = rf"(?:\A|(?<=>))\n?(?={cutter.tag.pattern})"
    inside = {at for tag in cutter.tag.finditer(text) for at in range(tag.start() + 1, tag.end())}
    gapped = re.sub(before_a_tag, lambda gap: gap[0] if gap.start() in inside else _GAP, text)
    return gapped.replace(_GAP * 2, _GAP)


def _lark(text: str) -> str:
    """Each character is a lexeme, since llguidance cannot go back to try a shorter lexeme."""
    return " ".join(_IN_LARK.get(char) or write_json(char) for char in text)


def _regex(text: str) -> str:
    return "".join(_IN_REGEX.get(char) or re.escape(char) for char in text)
