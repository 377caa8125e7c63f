"""The row that each chaos run gives."""

from collections.abc import Mapping, Sequence


def outcome_row(
    streams: int, failed: Sequence[object], changed: Sequence[object], events: Mapping[str, int]
) -> dict[str, str]:
    """Also prints the first few streams that went wrong."""
    for detail in [*failed[:5], *changed[:5]]:
        print(repr(detail), flush=True)
    return {
        "Streams": f"{streams:,}",
        "Failed": f"**{len(failed)}**",
        "Changed": f"**{len(changed)}**",
        "What happened, and how often": ", ".join(f"{k} ({n})" for k, n in sorted(events.items())),
    }
