"""Lengths of time as people type them, such as 30m, 1.5 h or 7 days."""

import re

DAY_SECONDS = 86400

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": DAY_SECONDS, "w": 7 * DAY_SECONDS}
_DURATION = re.compile(
    r"([0-9]{1,9}(?:\.[0-9]+)?) *(|s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)"
)


def parse_seconds(text: str, *, needs_unit: bool = True) -> float | None:
    """None if `text` is no duration. A bare number, where one is allowed, means seconds."""
    match = _DURATION.fullmatch(text.strip().lower())
    if not match or (needs_unit and not match[2]):
        return None
    return float(match[1]) * _UNIT_SECONDS[match[2][:1] or "s"]
