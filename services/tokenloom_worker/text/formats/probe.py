"""Renders known turns through a chat template, and cuts out what the model would have written."""

from collections.abc import Sequence
from typing import Any

from tokenloom_worker.text.chat.templating.templates import Template, Turn, try_render
from tokenloom_worker.text.formats.call_samples import FIRST, SECOND
from tokenloom_worker.text.formats.pieces import Cutter
from tokenloom_worker.text.formats.syntax import Call

QUESTION, TEXT, THOUGHT, RESULT, PURPOSE = "qquestion", "qtext", "qthought", "qresult", "qpurpose"
THINKING_ON = {"enable_thinking": True, "thinking": True}
THINKING_OFF = {"enable_thinking": False, "thinking": False}
CALL_IDS = ("qidqidqia", "qidqidqib")  # nine letters, as Mistral demands
USER = {"role": "user", "content": QUESTION}

_PROPERTIES = {"qka": {"type": "string", "description": "Its first argument"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["qka"]}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": PURPOSE, "parameters": _PARAMETERS}}
    for n in (FIRST, SECOND)
]


def calling(calls: Sequence[Call], **fields: str) -> Turn:
    listed = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, (name, arguments) in zip(CALL_IDS, calls, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed} | fields


def thinking_on(template: Template) -> dict[str, Any]:
    """The variables that make a template invite reasoning. Some want a level as well."""
    at_a_level = THINKING_ON | {"reasoning_effort": "high"}
    plain, levelled = (
        try_render(template, [USER], True, **variables).rpartition(QUESTION)[2]
        for variables in (THINKING_ON, at_a_level)
    )
    closes_the_block = levelled not in ("", plain) and plain.startswith(levelled)
    return at_a_level if closes_the_block else THINKING_ON


class Probe:
    """Every text that it returns starts after the user's question."""

    def __init__(self, template: Template, cutter: Cutter) -> None:
        self.template, self.cutter = template, cutter
        # The variable in which the template takes tools, if it does. SmolLM3 has its own.
        self.tools_variable = next(filter(self._lists_tools, ("tools", "xml_tools")), "")
        self._thinking_on = thinking_on(template)
        self.cue = self.render([], cue=True)
        self.before_text, _, self.after_text = self.render([self.answer()]).partition(TEXT)

    def render(self, turns: list[Turn], cue: bool = False, **variables: Any) -> str:
        tools = {self.tools_variable: TOOLS} if self.tools_variable else {}
        text = try_render(
            self.template, [USER, *turns], cue, **self._thinking_on | tools | variables
        )
        return text.rpartition(QUESTION)[2]

    def answer(self, **fields: str) -> Turn:
        return {"role": "assistant", "content": TEXT} | fields

    def without_header(self, text: str) -> str:
        """Removes the start of the assistant's turn, which the prompt already holds."""
        cued = self.cutter.common_start(self.cue, text)
        # Some templates put instructions before the cue, so the two differ before the header ends.
        header = self.before_text[len(self.cutter.common_start(self.cue, self.before_text)) :]
        if header.strip() and self.cue.rstrip().endswith(header.strip()):
            cued = self.cutter.common_start(self.before_text, text)
        return text[len(cued) :]

    def _lists_tools(self, variable: str) -> bool:
        return PURPOSE in try_render(self.template, [USER], True, **{variable: TOOLS})
