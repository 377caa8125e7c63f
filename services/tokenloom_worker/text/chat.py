"""Renders a conversation with the checkpoint's chat template."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

import jinja2

from tokenloom._rpc.failures import invalid, quoted
from tokenloom._rpc.transport import MAX_MESSAGES
from tokenloom.v1.generate_pb2 import ChatMessage
from tokenloom_worker.text.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")

Turn = dict[str, str]


class ChatFormat:
    def __init__(self, pretrained: Any, tokenizer: Tokenizer) -> None:
        self._pretrained = pretrained
        self._tokenizer = tokenizer
        self._has_system_role = self._prints("system")
        # Many templates print any role that they are given, trained on or not.
        named = re.search(r"""["']developer["']""", pretrained.get_chat_template())
        self._has_developer_role = bool(named) and self._prints("developer")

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
        return shield.encode(text)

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
        try:
            return probe in self._render(turns)
        except jinja2.TemplateSyntaxError:
            raise  # the checkpoint's fault, so it stops the load
        except Exception:
            return False

    def _render(self, turns: list[Turn]) -> str:
        text: str = self._pretrained.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        )
        return text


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
