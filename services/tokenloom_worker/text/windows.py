"""Encodes and decodes long texts a window at a time, with the same result as a single call.

In one call, a tokenizer takes about 300 bytes for each byte of text, and cannot be stopped early.
The result can differ only where a unigram vocabulary has equally likely ways to split a long run.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

WINDOW_CHARS = 2**15
MAX_WINDOW_CHARS = 2**18
# Windows overlap by twice this. The overlap's middle is far from both cuts, so the tokens there are
# those of the whole text.
_MARGIN_CHARS = 512
# In a run of one letter, the tokens depend on where a window begins. So this many starts are tried.
_SHIFTS = 32
_WINDOW_TOKENS = 2**13
_CONTEXT_TOKENS, _SEARCHED_TOKENS = 8, 128

Span = tuple[int, int]


class UnsplittableError(Exception):
    """A long text cannot be encoded in windows. The message follows a field's name."""


class Window(NamedTuple):
    begin: int  # in the whole text
    ids: list[int]
    spans: list[Span]  # of characters, counted from `begin`

    def first_from(self, position: int) -> int:
        return bisect_left(self.spans, position - self.begin, key=itemgetter(0))

    def around(self, index: int) -> list[tuple[int, int]]:
        """The ids and ends of the tokens on both sides of a boundary."""
        near = range(max(0, index - 2), min(index + 2, len(self.ids)))
        return [(self.ids[at], self.begin + self.spans[at][1]) for at in near]


def encode_in_windows(
    encode: Callable[[str], tuple[list[int], list[Span]]], text: str
) -> Iterator[Window]:
    """The text's tokens, in consecutive parts."""

    def window(begin: int, end: int) -> Window:
        return Window(begin, *encode(text[begin:end]))

    def join(left: Window, end: int) -> tuple[int, Window, int] | None:
        """The index at which `left` ends, the next window, and the index at which to resume."""
        if not 2 <= (cut := left.first_from(end - _MARGIN_CHARS)) <= len(left.ids) - 2:
            return None
        seam, wanted = left.begin + left.spans[cut][0], left.around(cut)
        overlap = left.begin + left.spans[min(left.first_from(end - 2 * _MARGIN_CHARS), cut - 2)][0]
        if overlap < end - WINDOW_CHARS // 2:
            return None
        for begin in range(overlap, overlap - _SHIFTS, -1):
            right = window(begin, begin + WINDOW_CHARS)
            if right.around(resume := right.first_from(seam)) == wanted:
                return cut, right, resume
        return None

    left, first, size = window(0, WINDOW_CHARS), 0, WINDOW_CHARS
    while left.begin + size < len(text):
        if joined := join(left, left.begin + size):
            cut, right, resume = joined
            yield Window(left.begin, left.ids[first:cut], left.spans[first:cut])
            left, first, size = right, resume, WINDOW_CHARS
            continue
        size, joint = size + WINDOW_CHARS, left.spans[:first]
        left = window(left.begin, left.begin + size)
        if size > MAX_WINDOW_CHARS or left.spans[:first] != joint:
            problem = f"has over {WINDOW_CHARS} characters in a row that the tokenizer cannot split"
            raise UnsplittableError(problem)
    yield Window(left.begin, left.ids[first:], left.spans[first:])


def decode_in_windows(decode: Callable[[Sequence[int]], str], ids: Sequence[int]) -> Iterator[str]:
    """The text, in consecutive parts. Each part is decoded after a few earlier tokens."""

    def clean_cuts(first: int) -> Iterator[tuple[int, int]]:
        """Where a context starts and ends, between characters. A character has up to 4 tokens."""
        for cut in range(first, min(len(ids), first + _SEARCHED_TOKENS)):
            for start in range(cut - _CONTEXT_TOKENS, cut - _CONTEXT_TOKENS + 4):
                if not decode(ids[start:cut]).endswith("\ufffd"):
                    yield start, cut

    context = begin = 0
    while begin < len(ids):
        end = begin + _WINDOW_TOKENS
        next_context, end = next(clean_cuts(end), (end, end))
        yield decode(ids[context:end])[len(decode(ids[context:begin])) :]
        context, begin = next_context, end
