"""Finds how a model writes its answers, from its templates."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from tokenloom.internal.deltas import JoinedDeltas
from tokenloom.v1.generate_pb2 import Delta
from tokenloom_worker.text.chat.history import History
from tokenloom_worker.text.chat.templating.templates import JinjaTemplate, Template
from tokenloom_worker.text.decode.splitter import Calling, Splitter
from tokenloom_worker.text.formats import listed
from tokenloom_worker.text.formats.answer_format import AnswerFormat
from tokenloom_worker.text.formats.call_samples import FIRST, SECOND, Writer, find_syntax
from tokenloom_worker.text.formats.calls import CallFormat, format_of
from tokenloom_worker.text.formats.frames import with_frame
from tokenloom_worker.text.formats.pieces import ID, Cutter, without_leading
from tokenloom_worker.text.formats.probe import CALL_IDS, RESULT, TEXT, THOUGHT, Probe, calling
from tokenloom_worker.text.formats.reasoning import COMMON_MARKERS, printed_reasoning, text_open
from tokenloom_worker.text.formats.response_template import ResponseTemplate
from tokenloom_worker.text.formats.syntax import Call
from tokenloom_worker.text.tokenizer import Tokenizer

_TRIAL_TEXT = "qtwo qwords"
_TRIAL: list[Call] = [
    (FIRST, {"qka": _TRIAL_TEXT, "qkb": 7, "qkc": ["qva", {"qkd": 1.5}], "qke": False}),
    (SECOND, {"qka": "qva"}),
]


@dataclass(frozen=True)
class Discovered:
    answer: AnswerFormat
    history: History
    tools_variable: str  # the template's variable for tools. Empty: we list them in the prompt
    own_calls: bool  # a call format was found that the base format lacks
    shows_tools: bool  # the template prints tools or calls, understood or not
    response_template_problem: str = ""


def discover(template: Template, tokenizer: Tokenizer, base: AnswerFormat) -> Discovered:
    """Keeps `base`'s value for whatever is not found."""
    if not (isinstance(template, JinjaTemplate) and template.response_template):
        return _discover(template, tokenizer, base, None)
    try:
        return _discover(template, tokenizer, base, ResponseTemplate(template.response_template))
    except Exception as error:  # transformers checks only some of a response_template
        found = _discover(template, tokenizer, base, None)
        return replace(found, response_template_problem=str(error) or repr(error))


def _discover(
    template: Template, tokenizer: Tokenizer, base: AnswerFormat, response: ResponseTemplate | None
) -> Discovered:
    probe = Probe(template, Cutter(tokenizer.control_pattern))
    printed = printed_reasoning(probe)
    harmony = printed.markers == listed.HARMONY_REASONING
    markers = (response and not harmony and response.reasoning_markers()) or printed.markers
    opened = any(probe.cue.rstrip().endswith(start) for start, _ in COMMON_MARKERS)
    thinks = base.thinks or opened or bool(markers)
    markers = markers or base.think_markers
    declared = response.text_markers() if response and not harmony else ("", "")
    opens = tuple(filter(None, [declared[0] or text_open(probe, markers)]))

    calls: CallFormat | None = None
    history = History(reasoning_key=printed.key)
    separate = markers in COMMON_MARKERS and _ends_before_calls(probe, base.end_of_turn)
    if not (separate or any(listed.native_format(template, tools) for tools in (True, False))):
        calls, history = _calls(probe, tokenizer, history, (*markers, *opens), response)
    if harmony:
        calls, opens = listed.HARMONY, listed.HARMONY_TEXT_OPENS
        history = replace(history, one_call=True, text_apart=False, text_as_reasoning=True)
    form = calls or base.call_format
    answer = replace(base, thinks=thinks, think_markers=markers, call_format=form)
    answer = with_frame(answer, probe, history, opens, declared)
    shows_tools = bool(probe.tools_variable) or _prints_calls(probe)
    variable = probe.tools_variable if calls else ""
    return Discovered(answer, history, variable, bool(calls), shows_tools)


def _ends_before_calls(probe: Probe, end_of_turn: str) -> bool:
    """Whether calls are printed as a further turn, so that an answer would end before them."""
    called = probe.without_header(probe.render([calling(_TRIAL[1:])]))
    before, name, _ = called.partition(SECOND)
    return bool(name and end_of_turn) and end_of_turn in before


def _prints_calls(probe: Probe) -> bool:
    return _TRIAL_TEXT in probe.render([calling(_TRIAL[:1])])


def _calls(
    probe: Probe,
    tokenizer: Tokenizer,
    history: History,
    markers: Sequence[str],
    response: ResponseTemplate | None,
) -> tuple[CallFormat | None, History]:
    """Prefers the chat template's spelling, as a response_template leaves white space open."""
    judge = response if response and response.has_calls() else None
    for no_text, as_json, named in product((False, True), repeat=3):
        tried = replace(history, no_empty_text=no_text, arguments_as_json=as_json, named_ids=named)
        write = partial(_written, probe, tried, markers)
        if not (form := _verified(write, probe.cutter, markers)):
            continue
        assert form.syntax
        if judge and not judge.reads(write(_TRIAL[1:]), _TRIAL[1:]) and judge.write(_TRIAL[1:]):
            break
        named = named or "functions." in form.syntax.opening
        return form, _refined(probe, replace(tried, one_call=form.between is None, named_ids=named))
    form = (judge and _verified(judge.write, probe.cutter, markers)) or _unprinted(probe, tokenizer)
    result = {"role": "tool", "content": RESULT, "name": FIRST, "tool_call_id": CALL_IDS[0]}
    shown = probe.render([probe.answer(), result], cue=True)
    return form, replace(history, names_results=bool(form), prints_results=RESULT in shown)


def _refined(probe: Probe, history: History) -> History:
    """For a template that prints calls: finds how it takes their results, and text beside them."""
    history = replace(history, prints_calls=True, names_results=True)
    result = {"role": "tool", "content": RESULT, "tool_call_id": CALL_IDS[0]}

    def shown(**fields: str) -> str:
        turns = history.reshape([calling(_TRIAL[:1], **fields), result])
        return probe.render(history.adapt(turns), cue=True)

    history = replace(history, prints_results=RESULT in shown())
    _, call, after = shown(content=TEXT).partition(_TRIAL_TEXT)
    if call and TEXT not in after:
        return history
    # Text would hide the calls, or be printed after their results, where it ends the turn.
    reasons = THOUGHT in shown(reasoning_content=THOUGHT)
    return replace(history, text_as_reasoning=reasons, text_apart=not reasons)


def _written(probe: Probe, history: History, markers: Sequence[str], calls: Sequence[Call]) -> str:
    text = probe.without_header(probe.render(history.adapt(history.reshape([calling(calls)]))))
    for id_ in CALL_IDS:
        text = text.replace(id_, ID)
    # An empty text may be printed too, with its markers.
    text = without_leading(text, *markers)
    closed = probe.cutter.common_start(text, probe.after_text.lstrip())
    ends = probe.cutter.tag_ends(closed)
    return text[ends[len(ends) > 1] :].lstrip() if ends else text


def _verified(write: Writer, cutter: Cutter, markers: Sequence[str]) -> CallFormat | None:
    """The format of `write`'s output, provided that parsing in it gives the calls back."""
    if not (syntax := find_syntax(write, cutter)):
        return None
    form = format_of(syntax, cutter, markers)
    calls, read = _TRIAL[:1] if form.between is None else _TRIAL, JoinedDeltas()
    splitter = Splitter(None, Calling(form, [FIRST, SECOND], after_text=True, key=b""))
    splitter.push(write(calls).replace(ID, CALL_IDS[0]), delta := Delta(), last=True)
    read.add(delta)
    try:
        same = [(c.name, json.loads(c.arguments)) for c in read.whole().tool_calls] == calls
    except ValueError:
        return None
    return form if same and not delta.text else None


def _unprinted(probe: Probe, tokenizer: Tokenizer) -> CallFormat | None:
    """For a template that lists the tools, and prints no calls."""
    if not probe.tools_variable or _prints_calls(probe):
        return None
    for syntax in listed.UNPRINTED:
        if len(tokenizer.encode(probe.cutter.through_first_tag(syntax.opening))) == 1:
            return format_of(syntax, probe.cutter)
    return listed.HERMES if listed.HERMES.trigger in probe.template.source else None
