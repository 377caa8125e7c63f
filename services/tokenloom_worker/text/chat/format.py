"""Renders a conversation with a chat template, and tokenizes it."""

import logging
import re
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.v1.generate_pb2 import Chat, ChatMessage
from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.chat.efforts import Efforts
from tokenloom_worker.text.chat.escaping import ControlTokenEscaper
from tokenloom_worker.text.chat.findings import format_findings
from tokenloom_worker.text.chat.images import ImageMarks
from tokenloom_worker.text.chat.templating.templates import Template, Turn, try_render
from tokenloom_worker.text.chat.tool_prompts import ToolPrompt, ToolPrompts
from tokenloom_worker.text.chat.turns import (
    check_message_count,
    fill_gaps,
    fold_system,
    join_repeats,
    merge_system,
    template_kwargs,
    to_turn,
)
from tokenloom_worker.text.formats.answer_format import base_format
from tokenloom_worker.text.formats.discovery import discover
from tokenloom_worker.text.tokenizer import MAX_TOKENS, Tokenizer

log = logging.getLogger(__name__)

EXAMPLE = [ChatMessage(role="user", content="What is the capital of France?")]

_MAX_KWARGS_CHARS = 2**16
# What transformers itself passes to a template, or takes as an option of its own.
_RESERVED = re.compile(
    r"(add_generation_prompt|chat_template|continue_final_message|conversations?|cue|documents"
    r"|max_length|messages|padding|raise_exception|return_\w+|self|strftime_now|tokenize\w*|tools"
    r"|truncation|turns|\w+_tokens?)"
)


class ChatFormat:
    """Raises whatever the template does if it cannot render the simplest conversation."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template = template
        self._tokenizer = tokenizer
        if "Hi!" not in template.render([{"role": "user", "content": "Hi!"}], cue=True):
            raise ValueError("it leaves the user's message out of the prompt")
        self._has_system_role = self._prints("system")
        # Mistral's templates print system text with the last turn, and only with a user's turn.
        self._always_prints_system = self._prints("system", {"role": "assistant", "content": "Hi"})
        self._prints_later_system = self._prints_every("system")
        # Many templates print any role, even a role that the model was not trained on.
        named = re.search(r"""["']developer["']""", template.source)
        self._has_developer_role = bool(named) and self._prints("developer")
        self._prints_later_developer = self._has_developer_role and self._prints_every("developer")
        self.base_format = base_format(template, tokenizer.control_pattern)
        found = discover(template, tokenizer, self.base_format)
        self.answer_format, self.thinks = found.answer, found.answer.thinks
        self._history = found.history
        self._efforts = Efforts(template, found.answer)
        self._tool_prompts = prompts = ToolPrompts(template, found)
        self._warned_of_refused_tools = False
        self.findings = format_findings(found, prompts.template_lists_tools, prompts.own_calls)
        self.example_ids = self.encode(Chat(messages=EXAMPLE))
        control_ids = {text: id_ for id_, text in tokenizer.control_tokens.items()}
        ends = [*template.stops, found.answer.end_of_turn]
        self.end_ids = [control_ids[text] for text in ends if text in control_ids]
        self.stops = [text for text in template.stops if text not in control_ids]

    def encode(
        self, chat: Chat, most: int = MAX_TOKENS, images: ImageMarks | None = None
    ) -> list[int]:
        check_message_count(chat)
        tools.check_tools(chat)
        tools.check_past_calls(chat)
        escaper = ControlTokenEscaper(self._tokenizer)
        turns = self._turns(chat)
        if images:
            images.place(chat, turns)
        cut = _mark_the_end(turns) if chat.continue_final_message else ""
        given = [turns, tools.definitions(chat), self._variables(chat)]
        turns, listed, variables = escaper.hide_all(given)
        text = self._render(turns, listed, variables, not cut, images)
        if cut not in text:
            raise invalid("continue_final_message", "fails: the template leaves that message out")
        ids = escaper.encode(text.partition(cut)[0] if cut else text, most)
        return ids if self.template.adds_special_tokens else self._tokenizer.wrap(ids)

    def ignored(self, chat: Chat) -> list[str]:
        """The hints in `chat` that the template cannot take, for Accepted.ignored."""
        return ["reasoning_effort"] if self._efforts.ignores(chat.reasoning_effort) else []

    def _render(
        self,
        turns: list[Turn],
        listed: list[dict[str, Any]],
        variables: dict[str, Any],
        cue: bool,
        images: ImageMarks | None,
    ) -> str:
        problem = ""
        for attempt, listing in self._attempts(turns, listed):
            render = partial(_render_with, self.template, cue, variables | listing)
            try:
                adapted = self._history.adapt(attempt)
                text = images.render(adapted, render) if images else render(adapted)
            except Exception as error:  # a template is a program, and can raise anything
                problem = f"were refused by the model's chat template: {error}"
                continue
            if listed and not listing and self._tool_prompts.template_lists_tools:
                self._warn_of_refused_tools()
            return text
        raise invalid("messages", problem, Reason.CHAT_TEMPLATE_REFUSED)

    def _warn_of_refused_tools(self) -> None:
        if not self._warned_of_refused_tools:
            self._warned_of_refused_tools = True
            log.warning(
                "the chat template failed on a request's tools or calls, so tokenloom's own "
                "instructions list the tools. This is logged once"
            )

    def _turns(self, chat: Chat) -> list[Turn]:
        turns = [to_turn(message, f"messages[{i}]") for i, message in enumerate(chat.messages)]
        # Some templates, such as gpt-oss's, print only the first turn of instructions.
        only_first = not any(turn["role"] in ("system", "developer") for turn in turns[1:])
        if self._prints_later_developer or (self._has_developer_role and only_first):
            return turns
        return [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]

    def _variables(self, chat: Chat) -> dict[str, Any]:
        field = "chat_template_kwargs"
        if len(chat.chat_template_kwargs) > _MAX_KWARGS_CHARS:
            raise invalid(field, f"may have {_MAX_KWARGS_CHARS} characters")
        variables = template_kwargs(chat)
        for name in filter(_RESERVED.fullmatch, variables):
            raise invalid(field, f"may not set {quoted(name)}")
        switched_on = variables.get("enable_thinking") is True
        return self._efforts.variables(chat.reasoning_effort, switched_on) | variables

    def _attempts(self, turns: list[Turn], listed: list[dict[str, Any]]) -> Iterator[ToolPrompt]:
        """The conversation as it is, then in ever plainer forms."""
        turns = turns if self._prints_later_system else merge_system(turns)
        by_user = turns[-1]["role"] == "user"
        prints_system = self._has_system_role if by_user else self._always_prints_system
        for form, listing in self._tool_prompts.prompts(turns, listed):
            yield ToolPrompt(form if prints_system else fold_system(form), listing)
            yield ToolPrompt(plain := join_repeats(fold_system(form)), listing)
            yield ToolPrompt(fill_gaps(plain), listing)

    def _prints(self, role: str, *later: Turn) -> bool:
        """Whether a first turn in this role reaches the prompt: some templates drop such a turn."""
        probe = secrets.token_hex(8)
        turns = [{"role": role, "content": probe}, {"role": "user", "content": "Hi"}, *later]
        return probe in try_render(self.template, turns, cue=not later)

    def _prints_every(self, instructor: str) -> bool:
        roles = ("system", instructor, "user", "assistant", instructor, "user")
        turns = [{"role": role, "content": secrets.token_hex(8)} for role in roles]
        text = try_render(self.template, turns, cue=True)
        return all(turn["content"] in text for turn in turns)


def _render_with(
    template: Template, cue: bool, variables: dict[str, Any], turns: list[Turn]
) -> str:
    return template.render(turns, cue, **variables)


def _mark_the_end(turns: list[Turn]) -> str:
    """Adds a mark to the last turn, at which the rendered text is to be cut."""
    if turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]:
        problem = "needs the last message to be the assistant's, without tool calls"
        raise invalid("continue_final_message", problem)
    turns[-1]["content"] += (mark := secrets.token_hex(8))
    return mark
