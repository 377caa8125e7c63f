"""Finds the markers around a model's reasoning, and around the text that follows it."""

from dataclasses import dataclass

from tokenloom_worker.text.formats.call_samples import FIRST
from tokenloom_worker.text.formats.pieces import without_leading
from tokenloom_worker.text.formats.probe import TEXT, THOUGHT, Probe, calling

COMMON_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
# Where templates look for the reasoning of an earlier turn.
_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")


@dataclass(frozen=True)
class Printed:
    key: str
    markers: tuple[str, str] | None


def printed_reasoning(probe: Probe) -> Printed:
    for key in _KEYS:
        # Many templates keep only the reasoning that led to a call.
        answered = probe.render([probe.answer(**{key: THOUGHT})])
        called = probe.render([calling([(FIRST, {"qka": "qva"})], **{key: THOUGHT})])
        if THOUGHT in answered or THOUGHT in called:
            return Printed(key, _markers(probe, answered, called))
    return Printed(_KEYS[0], None)


def text_open(probe: Probe, markers: tuple[str, str]) -> str:
    """What the model writes before its text, besides a think block."""
    start = without_leading(probe.without_header(probe.before_text), *markers)
    return start if probe.cutter.tag.search(start) else ""


def _markers(probe: Probe, answered: str, called: str) -> tuple[str, str] | None:
    cutter = probe.cutter
    before = (answered if THOUGHT in answered else called).partition(THOUGHT)[0]
    to_text = _between(answered, THOUGHT, TEXT)
    to_call = _between(called, THOUGHT, FIRST)
    if to_text and to_call:
        end = cutter.common_start(to_text, to_call).strip()
    else:
        end = (to_text or cutter.through_first_tag(to_call)).strip()
    for pair in COMMON_MARKERS:
        if end.startswith(pair[1]):
            return pair
    start = _start(probe, before, end)
    if not (start and cutter.tag.search(end)):
        return None
    if (opens := text_open(probe, (start, end))) and to_text.endswith(opens):
        end = to_text.removesuffix(opens).strip() or end
    return start, end


def _start(probe: Probe, before: str, end: str) -> str:
    if written := probe.without_header(before).strip():
        return written if probe.cutter.tag.search(written) else ""  # a role's name is no marker
    if cued := probe.cue[len(probe.cutter.common_start(probe.cue, before)) :].strip():
        return cued  # only the cue opens the block, and in plain words
    # The header and the marker run together. The marker has a tag of its own.
    tags = [tag for tag in probe.cutter.tag.finditer(before) if tag[0] not in end]
    tags = tags[-1:] if tags and not before[tags[-1].end() :].strip() else []
    tags = tags or list(probe.cutter.tag.finditer(before))[-2:]
    return before[tags[0].start() :].strip() if tags else ""


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""
