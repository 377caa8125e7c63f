"""Tokens that hold part of a character."""

import codecs
from collections.abc import Iterator, Sequence

from tokenloom_worker.text.tokenizer import Tokenizer

_CHARACTER_BYTES = 4
_MAX_UNSENT = 64  # bounds the search
_REPLACEMENT = "\ufffd".encode()


class Fragments:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spelt = ((tokenizer.token_bytes(id_), id_) for id_ in range(tokenizer.size))
        self._ids = {piece: id_ for piece, id_ in spelt if not is_text(piece)}
        self._longest = max(map(len, self._ids), default=0)

    def ends_inside_a_character(self, ids: Sequence[int]) -> bool:
        return _is_unfinished(b"".join(map(self._tokenizer.token_bytes, ids[-_CHARACTER_BYTES:])))

    def before(self, last_id: int, count: int, text: str) -> list[int] | None:
        """The unstreamed tokens that, followed by `last_id`, spell `text`. None if there are none.

        Each of them ends inside a character. If there are several ways, all give the same text.
        `count` is their likely number: some builds count a whole accepted draft at its first token.
        """
        last = self._tokenizer.token_bytes(last_id) if last_id < self._tokenizer.size else b""
        whole = text.encode()
        if is_text(last):
            return [] if whole.count(_REPLACEMENT) <= last.count(_REPLACEMENT) else None
        if not whole.endswith(last):
            return None
        unsent = whole[: len(whole) - len(last)]
        # A replacement character may stand for bytes that were no text.
        others = () if _REPLACEMENT in whole else range(1, len(unsent) + 1)
        counts = (each for each in (count, *others) if 0 < each <= _MAX_UNSENT)
        tried: set[tuple[int, int]] = set()
        return next((way for each in counts for way in self._splits(unsent, 0, each, tried)), None)

    def _splits(
        self, data: bytes, start: int, count: int, tried: set[tuple[int, int]]
    ) -> Iterator[list[int]]:
        if not count or (start, count) in tried:
            yield from [[]] if not count and start == len(data) else []
            return
        tried.add((start, count))
        for end in range(min(len(data), start + self._longest), start, -1):
            if (id_ := self._ids.get(data[start:end])) is not None and _is_unfinished(data[:end]):
                for rest in self._splits(data, end, count - 1, tried):
                    yield [id_, *rest]


def is_text(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece


def _is_unfinished(data: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-_CHARACTER_BYTES:])
    return bool(decoder.getstate()[0])
