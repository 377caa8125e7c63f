"""What a chat template is, and the kind that checkpoints bring."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

Turn = dict[str, Any]
# Any tag but those that belong inside an answer.
_TURN_TAG = re.compile(r"[<\[](?!/?(think|answer|tool_call)>)..")


class Template(Protocol):
    source: str
    adds_special_tokens: bool  # the template writes any BOS itself

    @property
    def stops(self) -> Sequence[str]:
        """Texts that end the assistant's turn, besides the token that follows a turn."""

    def render(self, turns: Sequence[Turn], cue: bool, **variables: Any) -> str:
        """`cue` opens the assistant's next turn."""


class JinjaTemplate:
    """A tokenizer's own template. transformers renders it in Jinja's sandbox."""

    adds_special_tokens = True
    stops = ()

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self.source: str = pretrained.get_chat_template()
        self.response_template: Any = getattr(pretrained, "response_template", None)
        self._defaults: dict[str, Any] = {}
        self._roles_with_parts: set[str] = set()
        if not self._prints("user"):
            self._detect_input_shape()

    def render(self, turns: Sequence[Turn], cue: bool, **variables: Any) -> str:
        turns = [_as_parts(t) if t["role"] in self._roles_with_parts else t for t in turns]
        variables = self._defaults | variables | {"add_generation_prompt": cue}
        if any(turn["content"] is None for turn in turns):
            # DeepSeek's templates print calls only beside a None, which transformers would drop.
            source = self._pretrained.get_chat_template(tools=variables.get("tools"))
            variables |= {"chat_template": "{% set messages = turns %}" + source, "turns": turns}
        return str(self._pretrained.apply_chat_template(turns, tokenize=False, **variables))

    def _detect_input_shape(self) -> None:
        """A template for tools may loop over None. A template for images loops over parts."""
        self._defaults = {"tools": []}
        if self._prints("user"):
            return
        self._defaults = {}
        for role in ("user", "system", "assistant", "tool"):
            if not self._prints(role):
                self._roles_with_parts.add(role)

    def _prints(self, role: str) -> bool:
        turn, user = {"role": role, "content": "Hi!"}, {"role": "user", "content": "a"}
        turns = {"user": [turn], "system": [turn, user]}.get(role, [user, turn])
        return "Hi!" in try_render(self, turns, cue=role != "assistant")


def _as_parts(turn: Turn) -> Turn:
    if isinstance(turn["content"], list):  # it has images
        return turn
    return turn | {"content": [{"type": "text", "text": turn["content"] or ""}]}


def turn_markers(template: Template, pretrained: Any) -> list[str]:
    """Added tokens that the template puts around turns, but that nobody marked as special."""
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    asked = try_render(template, turns[:1], cue=True)
    answered = try_render(template, turns, cue=False).rstrip()
    added = [t.content for t in pretrained.added_tokens_decoder.values() if not t.special]
    tags = filter(_TURN_TAG.match, added)
    return [tag for tag in tags if tag in asked or answered.endswith(tag)]


def try_render(template: Template, turns: list[Turn], cue: bool, **variables: Any) -> str:
    try:
        return template.render(turns, cue, **variables)
    except Exception:
        return ""
