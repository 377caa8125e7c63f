"""The grammar of a whole answer: reasoning, then text in a format, or tool calls."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.text.decode.splitter import Calling, Reading, Thinking
from tokenloom_worker.text.formats.calls import untriggered_heads
from tokenloom_worker.text.formats.pieces import NAME
from tokenloom_worker.text.grammar.parts import Part, arguments_part, format_part
from tokenloom_worker.text.json_text import write_json as literal

Parts = dict[str, Part]  # by the request's field that each part comes from

# White space before a marker is part of the marker's lexeme, so that it cannot come before text.
_GAP = r"/[ \n]{0,4}/"


class Grammar(NamedTuple):
    whole: str
    parts: dict[str, str]  # each part as a grammar by itself


def answer_grammar(
    spec: pb.GenerationSpec, reading: Reading, failures: Counter[str], spaced: bool = False
) -> Grammar:
    """Text from the request appears only in a separate part or a literal, so it injects no rule.

    `failures` counts, by field, the parts that did not compile. `spaced` allows a leading space.
    """
    parts: Parts = {}
    thinking, calling, frame = reading
    required = spec.chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    formatted = spec.output_format.WhichOneof("kind")
    free_text = not (required or formatted)
    space, thoughts = '" "?' if spaced else "", "thoughts" if thinking else ""
    rules = [f"start: {space} {thoughts} answer", "ANY: /(?s:.*)/"]
    if thinking:
        rules += _thinking_rules(thinking, r"/\s*/" if free_text else _GAP if frame else "")
    answers = [] if required else ["@format" if formatted else "ANY"]
    if formatted:
        parts[formatted] = format_part(spec.output_format) | {"name": "format"}
        if frame and frame.opens and not required:
            rules.append(f"open[lazy]: {_GAP} {_any_of(frame.opens)}")
            answers = ["open @format"]
    if calling:
        answers.append("calls")
        tools = _argument_parts(spec.chat, calling, parts, failures)
        more = _more_calls(spec.chat, calling)
        if calling.form.syntax:
            rules += _syntax_rules(calling, tools, more, frame.closes if frame else (), free_text)
        else:
            rules += _call_rules(calling, tools, more, free_text)
    rules.append(f"answer: {' | '.join(answers)}")
    whole = json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *parts.values()]})
    return Grammar(whole, {field: json.dumps({"grammars": [p]}) for field, p in parts.items()})


def _thinking_rules(thinking: Thinking, padding: str) -> list[str]:
    rest = r"think /\n\n?/?"
    return [
        f"thoughts: {rest}" if thinking.begun else f"thoughts: (begin {rest})?",
        f"begin[lazy]: {padding} {literal(thinking.start)}",
        f"think[lazy]: ANY {literal(thinking.end)}",
    ]


def _argument_parts(
    chat: pb.Chat, calling: Calling, parts: Parts, failures: Counter[str]
) -> dict[int, str]:
    """Adds a part for each tool that may be called. Returns those tools' names, by index."""
    required = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    tools = {i: tool.name for i, tool in enumerate(chat.tools) if tool.name in calling.names}
    for index in tools:
        field = f"tools[{index}].parameters"
        part = arguments_part(chat.tools[index], index, required, failures[field], calling)
        parts[field] = part | {"name": f"arguments{index}"}
    return tools


def _more_calls(chat: pb.Chat, calling: Calling) -> str:
    parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
    between = calling.form.between
    return f"({between} call)*" if parallel and between and not chat.tool_name else ""


def _syntax_rules(
    calling: Calling, tools: dict[int, str], more: str, closes: Sequence[str], free_text: bool
) -> list[str]:
    form, before = calling.form, "ANY" if free_text else _GAP
    calls = (f"{form.head.replace('NAME', name)} @arguments{i}" for i, name in tools.items())
    rules = [f"call: {' | '.join(calls)}"]
    if NAME in form.trigger:
        for index, name in tools.items():
            rules.append(
                f"named{index}[lazy]: {before} {literal(form.trigger.replace(NAME, name))}"
            )
        first = f"({' | '.join(f'named{index} @arguments{index}' for index in tools)})"
    else:
        triggers = [f"{before} {_any_of([form.trigger, *form.other_triggers])}"]
        if form.first_triggers:
            earlier = f"(ANY {_any_of(closes)})?" if free_text and closes else ""
            blank = r"/\s*/" if free_text else _GAP
            triggers.append(f"{earlier} {blank} {_any_of(form.first_triggers)}")
        rules.append(f"trigger[lazy]: {' | '.join(triggers)}")
        first = f"trigger {form.lead} call"
    if closes and not free_text:  # the model may close an empty text first
        rules.append(f"close[lazy]: {_GAP} {_any_of(closes)}")
        first = f"close? {first}"
    return [*rules, f"calls: {first} {more} {form.tail}"]


def _any_of(texts: Sequence[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def _call_rules(calling: Calling, tools: dict[int, str], more: str, free_text: bool) -> list[str]:
    """Beside free text, a lazy lexeme takes over at the moment that it matches."""
    form, rules, calls = calling.form, [], []
    for index, name in tools.items():
        # Beside free text, a head can be spelt in many ways, and so can what follows it.
        gap = r"/\s{1,8}/?" if free_text and not form.trigger else ""
        calls.append(f"head{index} {gap} @arguments{index} {gap} {form.close}")
        if free_text and not form.trigger:
            heads = (re.findall(r'"[^"]*"|.', head) for head in untriggered_heads(name))
            either = " | ".join(" BLANK ".join(map(literal, head)) for head in heads)
            rules.append(f"head{index}[lazy]: BLANK ({either})")
        else:
            rules.append(f"head{index}: {form.head.replace('NAME', name)}")
    trigger = literal(form.trigger) if form.trigger else ""
    if trigger and free_text:
        rules.append(f"trigger[lazy]: ANY {trigger}")
        trigger = "trigger"
    elif free_text:
        rules += [r"BLANK: /\s*/", f"tag[lazy]: BLANK {literal(form.markers[0])}"]
        trigger = "tag?"
    return [
        *rules,
        f"calls: {trigger} {form.lead} call {more} {form.tail}",
        f"call: {' | '.join(calls)}",
    ]
