"""The ways in which a conversation with tools can reach a template, best first."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenloom_worker.text.chat.templating.templates import Template, Turn
from tokenloom_worker.text.chat.tool_turns import calls_as_text, results_as_text, with_instructions
from tokenloom_worker.text.formats.discovery import Discovered
from tokenloom_worker.text.formats.listed import HERMES, native_format


class ToolPrompt(NamedTuple):
    turns: list[Turn]
    variables: dict[str, Any]  # empty unless the template is to list the tools


class ToolPrompts:
    def __init__(self, template: Template, found: Discovered) -> None:
        self._found = found
        # Some checkpoints have a second template, for when there are tools.
        self._native_with_tools = native_format(template, with_tools=True)
        self._native_without_tools = native_format(template, with_tools=False)
        self.template_lists_tools = bool(self._native_with_tools or found.tools_variable)
        self.own_calls = bool(self._native_with_tools or found.own_calls)

    def prompts(self, turns: list[Turn], tools: list[dict[str, Any]]) -> Iterator[ToolPrompt]:
        syntax = self._found.answer.call_format.syntax
        if self._found.own_calls:
            yield from self._in_the_models_syntax(turns, tools)
        elif native := self._native_with_tools if tools else self._native_without_tools:
            yield ToolPrompt(native.reshape(turns), {"tools": tools} if tools else {})
            if native is not HERMES:
                return
        plain = results_as_text(calls_as_text(turns, syntax))
        yield ToolPrompt(with_instructions(plain, tools, syntax), {})

    def _in_the_models_syntax(
        self, turns: list[Turn], tools: list[dict[str, Any]]
    ) -> Iterator[ToolPrompt]:
        history, syntax = self._found.history, self._found.answer.call_format.syntax
        turns = history.reshape(turns)
        as_text = calls_as_text(turns, syntax)
        if not history.prints_results:
            turns = as_text = results_as_text(as_text)
        elif not history.prints_calls:
            turns = as_text
        if tools and (variable := self._found.tools_variable):
            yield ToolPrompt(turns, {variable: tools})
            # The template may have failed only on a past call, whose arguments were no object.
            yield ToolPrompt(results_as_text(as_text), {variable: tools})
        yield ToolPrompt(with_instructions(turns, tools, syntax), {})
