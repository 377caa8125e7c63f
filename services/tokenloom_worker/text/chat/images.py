"""Puts a chat's images into its prompt.

Each image is first a mark in its turn's text, so it keeps its place however turns are reshaped.
"""

import re
import secrets
from collections.abc import Callable, Iterator

from tokenloom.internal.images import parts_of
from tokenloom.v1.generate_pb2 import Chat
from tokenloom_worker.text.chat.templating.templates import Template, Turn, try_render

_PART = {"type": "image"}


class ImageSyntax:
    """How one template shows an image. `token` is what the processor then expands."""

    def __init__(self, template: Template, token: str) -> None:
        self.token = token
        before, after = secrets.token_hex(8), secrets.token_hex(8)
        turn = {"role": "user", "content": [_text(before), _PART, _text(after)]}
        rendered = try_render(template, [turn], cue=True)
        between = rendered.partition(before)[2].rpartition(after)[0]
        self.inline = between if between.count(token) == 1 else token  # for use within a text


class ImageMarks:
    """Of one chat. Images are numbered in the order of its messages."""

    def __init__(self, syntax: ImageSyntax, expansion: Callable[[int], str]) -> None:
        self.order: list[int] = []  # as the rendered prompt has them
        self._syntax = syntax
        self._expansion = expansion
        self._mark = secrets.token_hex(8)
        self._pattern = re.compile(f"{self._mark}([0-9]+)x")
        self._count = 0

    def place(self, chat: Chat, turns: list[Turn]) -> None:
        """`turns` has one for each message."""
        for message, turn in zip(chat.messages, turns, strict=True):
            parts = parts_of(message)
            turn["content"] = "".join(p if isinstance(p, str) else self._new_mark() for p in parts)

    def render(self, turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
        """Raises if the template leaves an image out, in whatever form it is given."""
        marks = (self._pattern.findall(turn["content"] or "") for turn in turns)
        self.order = [int(number) for own in marks for number in own]
        *with_parts, plain = self._forms(turns)
        for form in with_parts:
            try:
                pieces = render(form).split(self._syntax.token)
            except Exception:  # many templates take only text in a tool's turn
                continue
            if len(pieces) == self._count + 1:
                return self._expanded(pieces)
        return self._expanded(render(plain).split(self._syntax.token))

    def _new_mark(self) -> str:
        self._count += 1
        return f"{self._mark}{self._count - 1}x"

    def _forms(self, turns: list[Turn]) -> Iterator[list[Turn]]:
        for roles_with_parts in (("user", "tool"), ("user",), ()):
            yield [self._shown(turn, turn["role"] in roles_with_parts) for turn in turns]

    def _shown(self, turn: Turn, as_parts: bool) -> Turn:
        first, *later = self._pattern.split(turn["content"] or "")[::2]
        if not (later and as_parts):
            return turn | {"content": self._syntax.inline.join([first, *later])} if later else turn
        parts = [_text(first), *(part for text in later for part in (_PART, _text(text)))]
        return turn | {"content": [part for part in parts if part.get("text") != ""]}

    def _expanded(self, pieces: list[str]) -> str:
        if not len(pieces) - 1 == len(self.order) == self._count:
            raise ValueError(f"it shows {len(pieces) - 1} images, and they hold {self._count}")
        texts = [*map(self._expansion, self.order), ""]
        return "".join(piece + text for piece, text in zip(pieces, texts, strict=True))


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
