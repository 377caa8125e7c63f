"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


def undecided_from(text: str, stops: Sequence[str]) -> int:
    """The start of the longest suffix of `text` that more text could turn into one of `stops`."""
    first_possible = len(text) + 1 - max(map(len, stops), default=1)
    for start in range(max(0, first_possible), len(text)):
        tail = text[start:]
        if any(len(stop) > len(tail) and stop.startswith(tail) for stop in stops):
            return start
    return len(text)


class StopFinder:
    def __init__(self) -> None:
        self._tail = ""  # could be the start of a stop string
        self._released = 0  # characters of the tail that were already returned

    def push(
        self, text: str, stops: Sequence[str], may_stop: bool, keep: bool = False
    ) -> tuple[str, str | None]:
        """The text that is safe to release, and the stop string that ends it if one does.

        With `keep`, the stop string is part of that text, so nothing need be held back.
        """
        text, start = self._tail + text, self._released
        self._tail, self._released = "", 0
        if may_stop:
            # The match that ends first wins, so the result does not depend on how text is cut up.
            matches = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
            if matches:
                end, at, stop = min(matches)
                return text[start : end if keep else at], stop
        cut = undecided_from(text, stops)
        end = len(text) if keep else max(start, cut)
        self._tail, self._released = text[cut:], end - cut
        return text[start:end], None

    def flush(self) -> str:
        held = self._tail[self._released :]
        self._tail, self._released = "", 0
        return held
