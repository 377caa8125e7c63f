"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


def undecided_from(text: str, stops: Sequence[str]) -> int:
    """Where the end of `text` starts that more text could turn into one of `stops`."""
    first_possible = len(text) + 1 - max(map(len, stops), default=1)
    for start in range(max(0, first_possible), len(text)):
        tail = text[start:]
        if any(len(stop) > len(tail) and stop.startswith(tail) for stop in stops):
            return start
    return len(text)


class StopFinder:
    def __init__(self) -> None:
        self._held = ""

    def push(self, text: str, stops: Sequence[str], may_stop: bool) -> tuple[str, str | None]:
        """The text that is safe to release, and the stop string that follows it if one does."""
        text, self._held = self._held + text, ""
        if may_stop:
            # The match that ends first, so that the result is the same however text is cut up.
            matches = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
            if matches:
                _, at, stop = min(matches)
                return text[:at], stop
        cut = undecided_from(text, stops)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
