"""Decides which of the tags after a text close the text, and which end the whole answer."""

from dataclasses import replace

from tokenloom_worker.text.chat.history import History
from tokenloom_worker.text.decode.splitter import Frame
from tokenloom_worker.text.formats import listed
from tokenloom_worker.text.formats.answer_format import AnswerFormat
from tokenloom_worker.text.formats.call_samples import FIRST
from tokenloom_worker.text.formats.calls import CallFormat, format_of
from tokenloom_worker.text.formats.probe import TEXT, Probe, calling
from tokenloom_worker.text.formats.reasoning import COMMON_MARKERS


def with_frame(
    answer: AnswerFormat,
    probe: Probe,
    history: History,
    opens: tuple[str, ...],
    declared: tuple[str, str],
) -> AnswerFormat:
    """`opens` begin a text. `declared` are the text's markers in a response_template."""
    form, think_end = answer.call_format, answer.think_markers[1]
    if answer.thinks and "".join(listed.RESPONSE_TAGS) in probe.template.source:
        start, end = listed.RESPONSE_TAGS
        return replace(answer, frame=Frame((start,), (end,), plain=True))
    common = answer.think_markers in COMMON_MARKERS
    if common and not form.syntax and not declared[0]:
        return answer

    called = probe.render(history.adapt([calling([(FIRST, {"qka": "qva"})], content=TEXT)]))
    to_call, name, _ = called.partition(TEXT)[2].partition(FIRST)
    inner = [*answer.think_markers, *opens, to_call if name and form.syntax else ""]
    inside = set(probe.cutter.controls.findall(" ".join(inner)))
    # The control tokens that follow a text, and that no answer needs inside it.
    enders = [t for t in probe.cutter.controls.findall(probe.after_text) if t not in inside]
    closes = [declared[1]]
    # A model that the base format can read keeps its end token, as that is in its fingerprint.
    if not common:
        if answer.end_of_turn in inside:
            closes += _closes(probe, to_call, enders)
            answer = replace(answer, end_of_turn=enders[0] if enders else "")
        if opens:
            closes.insert(0, think_end)  # every message ends as reasoning does
        elif probe.without_header(probe.before_text).strip() == think_end:
            closes.append(think_end)  # the model declines to think
    frame = Frame(opens, tuple(dict.fromkeys(filter(None, closes))))
    others = (*answer.think_markers, *frame.opens, *frame.closes)
    form = _ending_before([*enders, answer.end_of_turn], form, probe, others)
    return replace(answer, call_format=form, frame=frame)


def _closes(probe: Probe, to_call: str, enders: list[str]) -> list[str]:
    """The tags that close a text whether or not calls follow, then those that close the answer."""
    cutter, ending = probe.cutter, _before(probe.after_text, enders).strip()
    shared = cutter.common_start(ending, to_call.lstrip()) or ending
    shared = shared[: max(cutter.tag_ends(shared)[:2], default=0)]
    return [shared, ending[len(shared) :].strip()]


def _ending_before(
    enders: list[str], form: CallFormat, probe: Probe, others: tuple[str, ...]
) -> CallFormat:
    """Cuts `closing` at the first ender, since a sample runs on to its turn's end or beyond."""
    if not form.syntax or form is listed.HARMONY:
        return form
    syntax = replace(form.syntax, closing=_before(form.syntax.closing, enders))
    return format_of(syntax, probe.cutter, others)


def _before(text: str, enders: list[str]) -> str:
    for ender in filter(None, enders):
        text = text.partition(ender)[0]
    return text
