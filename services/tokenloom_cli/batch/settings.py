"""The options of `batch`. This module imports little, so that `--help` is quick."""

from dataclasses import dataclass

from tokenloom_service.settings import option


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    api_key: str | None = option(None, "The gateway's API key.", secret=True, metavar="KEY")
    completion_window: str = option(
        "24h", "Lines that have no answer after so long fail. Up to 30d.", metavar="TIME"
    )
    fresh: bool = option(False, "Start a new batch, even if this input has one already.")
