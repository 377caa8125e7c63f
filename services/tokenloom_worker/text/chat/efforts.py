"""Turns a request's reasoning effort into the variables that a template knows."""

import re
from typing import Any

from tokenloom_worker.text.chat.templating.templates import Template, try_render
from tokenloom_worker.text.formats.answer_format import AnswerFormat
from tokenloom_worker.text.formats.listed import HARMONY, HARMONY_EFFORTS
from tokenloom_worker.text.formats.probe import THINKING_OFF, THINKING_ON, USER, thinking_on
from tokenloom_worker.text.formats.reasoning import COMMON_MARKERS

_MAX_EFFORT_CHARS = 64
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort")  # the first is the usual name


class Efforts:
    def __init__(self, template: Template, form: AnswerFormat) -> None:
        self._template, self._thinks = template, form.thinks
        self._nearest = HARMONY_EFFORTS if form.call_format is HARMONY else {}
        self._level_variable = max(_LEVEL_VARIABLES, key=template.source.__contains__)
        self._on = thinking_on(template)
        self._off: dict[str, Any] = THINKING_OFF
        has_switch = self._render(THINKING_ON) != self._render(THINKING_OFF)
        if not has_switch and form.think_markers not in COMMON_MARKERS:
            # The template may know only levels. Its lowest level is the nearest to none.
            for level in ("none", "no_think", "low"):
                named = level == "low" or re.search(f"[\"']{level}[\"']", template.source)
                if named and self._render(lowest := THINKING_OFF | {"reasoning_effort": level}):
                    self._off = lowest
                    break

    def variables(self, effort: str, switched_on: bool) -> dict[str, Any]:
        if effort == "none":
            return self._off
        if not (effort and self._thinks):
            needs_a_level = switched_on and self._on != THINKING_ON
            return self._on if needs_a_level else {}
        return self._on if self.ignores(effort) else self._at(effort)

    def ignores(self, effort: str) -> bool:
        """Whether the model does not reason, or its template rejects this level."""
        if effort in ("", "none"):
            return False
        usable = self._thinks and len(effort) <= _MAX_EFFORT_CHARS
        return not (usable and self._render(self._at(effort)))

    def _at(self, effort: str) -> dict[str, Any]:
        return THINKING_ON | {self._level_variable: self._nearest.get(effort, effort)}

    def _render(self, variables: dict[str, Any]) -> str:
        return try_render(self._template, [USER], True, **variables)
