"""All that is known of how a model writes its answers."""

import re
from dataclasses import dataclass

from tokenloom_worker.text.chat.templating.templates import Template, try_render
from tokenloom_worker.text.decode.splitter import Frame
from tokenloom_worker.text.formats.calls import CallFormat
from tokenloom_worker.text.formats.listed import HERMES, native_format
from tokenloom_worker.text.formats.probe import TEXT, USER
from tokenloom_worker.text.formats.reasoning import COMMON_MARKERS


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    thinks: bool
    think_markers: tuple[str, str]
    call_format: CallFormat
    frame: Frame | None = None
    end_of_turn: str  # the control token after an answer, which fine-tunes' configs often lack

    def essentials(self, with_calls: bool) -> tuple[object, ...]:
        """Two formats read an answer alike if these values are equal. Their `repr` is stable."""
        calls = (self.call_format.syntax or self.call_format.name) if with_calls else None
        return self.think_markers, self.frame or Frame(), calls

    def markers(self, controls: re.Pattern[str], with_calls: bool) -> frozenset[str]:
        """The control tokens that the splitter must see."""
        frame = self.frame or Frame()
        texts = [*self.think_markers, *frame.opens, *frame.closes]
        texts += self.call_format.markers if with_calls else ()
        if self.frame:
            texts = [token for text in texts for token in controls.findall(text)]
        return frozenset(filter(controls.fullmatch, texts))


def base_format(template: Template, controls: re.Pattern[str]) -> AnswerFormat:
    """The format that every release knows. A stream from an older release resumes in it."""
    used = [pair for pair in COMMON_MARKERS if pair[1] in template.source]
    answered = try_render(template, [USER, {"role": "assistant", "content": TEXT}], cue=False)
    end = controls.match(answered.partition(TEXT)[2].lstrip())
    return AnswerFormat(
        thinks=bool(used),
        think_markers=(used or COMMON_MARKERS)[0],
        call_format=native_format(template, with_tools=True) or HERMES,
        end_of_turn=end[0] if end else "",
    )
