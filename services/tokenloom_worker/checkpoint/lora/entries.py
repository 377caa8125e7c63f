"""The value of `--adapters`. This module stays light, for `--help`."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from tokenloom_service.process import ServiceError


class AdapterEntry(NamedTuple):
    model: str  # a folder or a hub id
    name: str | None = None
    revision: str | None = None

    @property
    def label(self) -> str:
        """The main name under which it is served."""
        return self.name or self.model.rstrip("/")

    def __str__(self) -> str:
        named = f"{self.name}={self.model}" if self.name else self.model
        return f"{named}@{self.revision}" if self.revision else named


def parse_adapters(text: str | None) -> list[AdapterEntry]:
    """`text` is [NAME=]PATH_OR_ID[@REVISION],..."""
    return [_entry(part.strip()) for part in (text or "").split(",") if part.strip()]


def format_adapters(entries: Iterable[AdapterEntry]) -> str | None:
    """The inverse of `parse_adapters`. Refuses an entry that would be read back as another."""
    entries = list(entries)
    for entry in entries:
        if "," in str(entry) or "=" in (entry.name or "") or _entry(str(entry)) != entry:
            raise ServiceError(
                f"the adapter {entry.label!r} cannot be listed: its name may hold no , or =, and "
                "its path no comma. Rename it, or link to its folder."
            )
    return ",".join(map(str, entries)) or None


def _entry(text: str) -> AdapterEntry:
    # A folder's own name may hold = or @, as in runs/lr=1e-4.
    name, _, place = ("", "", text) if "=" not in text or _is_folder(text) else text.partition("=")
    place = place.strip()
    model, _, revision = (place, "", "") if _is_folder(place) else place.partition("@")
    if not model:
        raise ServiceError(f"--adapters: {text!r} names no folder or hub id. Give NAME=PATH_OR_ID.")
    return AdapterEntry(model, name.strip() or None, revision or None)


def _is_folder(text: str) -> bool:
    return os.path.isdir(os.path.expanduser(text))  # noqa: PTH111, PTH112 (these never raise)
