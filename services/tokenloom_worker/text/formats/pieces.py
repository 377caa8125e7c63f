"""Compares a template's texts without ever cutting a tag, a control token or a word."""

import re

# Private-use characters that stand, in a syntax, for what differs from call to call.
NAME, ID, COUNT = "\ue000", "\ue001", "\ue002"

_TAG = r"</?[^<>\s\ue000-\ue002]+>|\[/?[A-Z][A-Z_ ]{2,}\]"


class Cutter:
    """A piece is a tag, a word, a number or any other character. A control token is a tag."""

    def __init__(self, controls: re.Pattern[str]) -> None:
        self.controls = controls
        self.tag = re.compile(f"{controls.pattern}|{_TAG}")
        self._piece = re.compile(rf"{self.tag.pattern}|\d+|[^\W\d]+|(?s:.)")

    def pieces(self, text: str) -> list[str]:
        return self._piece.findall(text)

    def common_start(self, one: str, other: str) -> str:
        shared = []
        for mine, theirs in zip(self.pieces(one), self.pieces(other), strict=False):
            if mine != theirs:
                break
            shared.append(mine)
        return "".join(shared)

    def tag_ends(self, text: str) -> list[int]:
        return [match.end() for match in self.tag.finditer(text)]

    def through_first_tag(self, text: str) -> str:
        """Empty if there is no tag."""
        return text[: min(self.tag_ends(text), default=0)]

    def with_counts(self, text: str) -> str:
        """Replaces each number with COUNT, since a number in a sample counts the calls."""
        return "".join(COUNT if piece.isdigit() else piece for piece in self.pieces(text))


def without_leading(text: str, *markers: str) -> str:
    """Takes off the markers, in any order, and white space around them."""
    while marker := next((m for m in markers if m and text.lstrip().startswith(m)), None):
        text = text.lstrip()[len(marker) :]
    return text.lstrip()
