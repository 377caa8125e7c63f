"""Reads a config file into the values that flags would give."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic

from tokenloom_cli.config import schema
from tokenloom_service.document import Document, DocumentError
from tokenloom_service.process import ServiceError
from tokenloom_store.settings import NO_DATABASE
from tokenloom_worker.checkpoint.lora.entries import AdapterEntry, format_adapters, parse_adapters

Place = tuple[str | int, ...]  # the keys and indexes that lead to a value

_MAX_BYTES = 2**20
_SHAPE = "the file must be lines of `option: value`, with the list of models under `models:`"


class ConfigFile:
    """`options` are those at the top, and `models` is None if the file lists none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._spellings: dict[Place, str] = {}
        try:
            self._document = Document(self._read())
        except DocumentError as error:
            raise ServiceError(f"{path}, {error}") from None
        if not isinstance(top := self._document.value, dict):
            raise self.error((), "the file is empty" if top is None else _SHAPE)
        try:
            valid = schema.File.model_validate(self._respelt(top, ()))
        except pydantic.ValidationError as invalid:
            # A misspelt key explains a missing one.
            first = min(invalid.errors(), key=lambda error: error["type"] == "missing")
            raise self.error(first["loc"], schema.cause_of(first)) from None
        options = valid.model_dump(exclude_unset=True, exclude={"version"})
        entries = options.pop("models", None)
        self.options = self._located(options, ())
        self.models: list[dict[str, Any]] | None = None
        if entries is not None:
            self.models = [self._located(entry, ("models", i)) for i, entry in enumerate(entries)]
        if "model" in self.options:
            if entries is not None:
                raise self.error(("model",), "give model or models, not both")
            self.models = [{"model": self.options.pop("model")}]

    def error(self, place: Place, cause: str) -> ServiceError:
        spelt = [self._spellings.get(place[: i + 1], step) for i, step in enumerate(place)]
        return ServiceError(f"{self.path}, line {self._document.line_of(spelt)}: {cause}")

    @contextmanager
    def blaming(self, entry: Place | None = None) -> Iterator[None]:
        """Gives an error the line of the option that it names as a flag, or else of `entry`."""
        try:
            yield
        except ServiceError as error:
            keys = [flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", str(error))]
            places = [(*within, key) for key in keys for within in (entry or (), ())]
            if (place := next(filter(self._spellings.__contains__, places), entry)) is None:
                raise
            raise self.error(place, str(error)) from None

    def _read(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise ServiceError(f"--config {self.path}: {error.strerror}") from error
        if len(data) > _MAX_BYTES:
            raise ServiceError(f"--config {self.path}: it is larger than {_MAX_BYTES} bytes")
        return data

    def _respelt(self, section: Mapping[Any, Any], place: Place) -> dict[str, Any]:
        """Keys get underscores. One that begins with `x-` at the top only holds anchors."""
        values: dict[str, Any] = {}
        for written, value in section.items():
            key = str(written).lstrip("-").replace("-", "_")
            if not place and key.startswith("x_"):
                continue
            self._spellings[*place, key] = written
            if key in values:
                raise self.error((*place, key), "this option is given twice, with - and with _")
            values[key] = value
        if not place and isinstance(entries := values.get("models"), list):
            entries = [{"model": entry} if isinstance(entry, str) else entry for entry in entries]
            values["models"] = [
                self._respelt(entry, ("models", index)) if isinstance(entry, dict) else entry
                for index, entry in enumerate(entries)
            ]
        return values

    def _located(self, values: dict[str, Any], place: Place) -> dict[str, Any]:
        """Paths become absolute. A model keeps the names that its path gave it as written."""
        located = {key: self._value(key, value) for key, value in values.items()}
        if located.get("model") != (written := values.get("model")):
            located["model_as_written"] = written
        if "adapters" in values:
            with self.blaming((*place, "adapters")):
                located["adapters"] = format_adapters(self._adapters(values["adapters"]))
        return located

    def _value(self, key: str, value: Any) -> Any:
        option = schema.OPTIONS.get(key)
        forms = option.metadata["typer"].get("metavar") or "" if option else "MODEL"
        if option and option.type == Path | None:
            return Path(self._path(value))
        if forms == "FILE" or (key == "database" and _names_a_file(value)):
            return self._path(value)
        may_be_local = isinstance(value, str) and forms.startswith(("MODEL", "FILE|NAME"))
        return self._path_if_local(value) if may_be_local else value

    def _adapters(self, written: Mapping[str, str]) -> Iterator[AdapterEntry]:
        for entry in parse_adapters(written.get("")):
            yield entry._replace(model=self._path_if_local(entry.model), name=entry.label)
        for name, source in written.items():
            if name:
                local = self._path_if_local(source)
                model, _, revision = source.partition("@")
                on_hub = AdapterEntry(model, name, revision or None)
                yield AdapterEntry(local, name) if local.startswith("/") else on_hub

    def _path(self, text: str) -> str:
        # Links are kept, so that a reload follows one that has been pointed elsewhere.
        path = self.path.parent / os.path.expanduser(text)  # noqa: PTH111 (it never raises)
        return f"{path}{'/' * text.endswith('/')}"

    def _path_if_local(self, text: str) -> str:
        """Anything else is a hub id or a built-in name. A GGUF folder may be followed by :TAG."""
        exists = (os.path.exists(self._path(t)) for t in (text, text.partition(":")[0]))  # noqa: PTH110
        return self._path(text) if text.startswith((".", "~")) or any(exists) else text


def _names_a_file(database: str) -> bool:
    return "://" not in database and database.lower() not in (NO_DATABASE, ":memory:")
