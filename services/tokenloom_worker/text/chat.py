"""Renders a conversation with a chat template, and tokenizes it."""

import re
import secrets
from collections.abc import Sequence
from typing import Any, Protocol

from tokenloom._rpc.failures import invalid, quoted
from tokenloom._rpc.transport import MAX_MESSAGES
from tokenloom.v1.generate_pb2 import ChatMessage
from tokenloom_worker.text.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")

Turn = dict[str, str]


EXAMPLE = [ChatMessage(role="user", content="What is the capital of France?")]


class Template(Protocol):
    source: str
    adds_special_tokens: bool  # it writes the BOS itself, if the model wants one

    @property
    def stops(self) -> Sequence[str]:
        """Texts that end the assistant's turn, besides the token that follows one."""

    def render(self, turns: Sequence[Turn], cue: bool) -> str:
        """`cue` opens the assistant's next turn."""


class JinjaTemplate:
    """A tokenizer's own template. transformers renders it in Jinja's sandbox."""

    adds_special_tokens = True
    stops = ()

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self.source: str = pretrained.get_chat_template()

    def render(self, turns: Sequence[Turn], cue: bool) -> str:
        text: str = self._pretrained.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=cue
        )
        return text


def turn_markers(template: Template, pretrained: Any) -> list[str]:
    """Added tokens that the template puts between turns, but that nobody marked as special."""
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    text = _try_render(template, turns, cue=False)
    added = (token for token in pretrained.added_tokens_decoder.values() if not token.special)
    return [t.content for t in added if re.match(r"[<\[]..", t.content) and t.content in text]


class ChatFormat:
    """Raises whatever the template does if it cannot render the simplest conversation."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._has_system_role = self._prints("system")
        # Many templates print any role that they are given, trained on or not.
        named = re.search(r"""["']developer["']""", template.source)
        self._has_developer_role = bool(named) and self._prints("developer")
        if "Hi!" not in self._render([{"role": "user", "content": "Hi!"}]):
            raise ValueError("it leaves the user's message out of the prompt")
        self.example_ids = self.encode(EXAMPLE)
        control_ids = {text: id_ for id_, text in tokenizer.control_tokens.items()}
        ends = [*template.stops, *self._end_of_turn()]
        self.end_ids = [control_ids[text] for text in ends if text in control_ids]
        self.stops = [text for text in template.stops if text not in control_ids]

    def encode(self, messages: Sequence[ChatMessage]) -> list[int]:
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise invalid("messages", f"must have 1 to {MAX_MESSAGES} entries, not {len(messages)}")
        shield = _Shield(self._tokenizer)
        turns = [self._turn(index, message, shield) for index, message in enumerate(messages)]
        try:
            text = self._render(turns if self._has_system_role else _fold_system(turns))
        except Exception:  # a template is a program, and can raise anything
            try:
                text = self._render(_join_repeats(_fold_system(turns)))
            except Exception as error:
                problem = f"were refused by the model's chat template: {error}"
                raise invalid("messages", problem, "chat_template_refused") from error
        ids = shield.encode(text)
        return ids if self.template.adds_special_tokens else self._tokenizer.wrap(ids)

    def _turn(self, index: int, message: ChatMessage, shield: "_Shield") -> Turn:
        if message.role not in _ROLES:
            problem = f"must be one of {', '.join(_ROLES)}, not {quoted(message.role)}"
            raise invalid(f"messages[{index}].role", problem)
        as_system = message.role == "developer" and not self._has_developer_role
        turn = {"role": "system" if as_system else message.role}
        optional = {"name": message.name, "tool_call_id": message.tool_call_id}
        texts = {"content": message.content} | {key: v for key, v in optional.items() if v}
        return turn | {key: shield.hide(text) for key, text in texts.items()}

    def _prints(self, role: str) -> bool:
        """Whether a first turn in this role reaches the prompt: some templates drop it."""
        probe = secrets.token_hex(8)
        turns = [{"role": role, "content": probe}, {"role": "user", "content": "Hi"}]
        return probe in _try_render(self.template, turns, cue=True)

    def _end_of_turn(self) -> list[str]:
        """The control token after an answer. Fine-tunes often leave it out of their configs."""
        probe = secrets.token_hex(8)
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": probe}]
        after = _try_render(self.template, turns, cue=False).partition(probe)[2]
        match = self._tokenizer.control_pattern.match(after.lstrip())
        return [match[0]] if match else []

    def _render(self, turns: list[Turn]) -> str:
        return self.template.render(turns, cue=True)


def _try_render(template: Template, turns: list[Turn], cue: bool) -> str:
    try:
        return template.render(turns, cue)
    except Exception:
        return ""


class _Shield:
    """Keeps control tokens that were typed in a message apart from the template's own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._mark = secrets.token_hex(8)
        self._hidden = False

    def hide(self, text: str) -> str:
        text, count = self._tokenizer.control_pattern.subn(
            lambda match: f"{self._mark}{match[0].encode().hex()}x", text
        )
        self._hidden |= count > 0
        return text

    def encode(self, rendered: str) -> list[int]:
        if not self._hidden:
            return self._tokenizer.encode(rendered)
        ids: list[int] = []
        plain = ""  # runs without a typed control token are encoded whole, as usual
        for piece in re.split(f"({self._tokenizer.control_pattern.pattern})", rendered):
            if self._mark in piece:
                typed = re.sub(f"{self._mark}([0-9a-f]+)x", _unhide, piece)
                ids += self._tokenizer.encode(plain) + self._tokenizer.encode_literally(typed)
                plain = ""
            else:
                plain += piece
        return ids + self._tokenizer.encode(plain)


def _unhide(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1]).decode()


def _fold_system(turns: list[Turn]) -> list[Turn]:
    """Moves all system text to the start of the first user turn."""
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    rest = [turn for turn in turns if turn["role"] != "system"]
    if not system:
        return rest
    for index, turn in enumerate(rest):
        if turn["role"] == "user":
            rest[index] = turn | {"content": "\n\n".join([*system, turn["content"]])}
            return rest
    return [{"role": "user", "content": "\n\n".join(system)}, *rest]


def _join_repeats(turns: list[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for turn in turns:
        if joined and joined[-1]["role"] == turn["role"] != "tool":
            joined[-1] = joined[-1] | {"content": f"{joined[-1]['content']}\n\n{turn['content']}"}
        else:
            joined.append(turn)
    return joined
