"""Keeps control tokens that were typed in a message apart from the template's own."""

import re
import secrets
from typing import Any

from tokenloom_worker.text.tokenizer import Tokenizer


class Shield:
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

    def hide_all(self, value: Any) -> Any:
        """Every string in a JSON value."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide_all(item) for item in value]
        return self.hide(value) if isinstance(value, str) else value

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
