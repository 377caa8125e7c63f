"""Tells whether the local files that a worker would read have changed, without reading them."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenloom_worker.checkpoint.lora.entries import parse_adapters
from tokenloom_worker.settings import WorkerSettings

Stamp = frozenset[tuple[str, int, int, int, int]]

# A trainer's logs and notes share the folder, and must not count.
_READ = (".bin", ".gguf", ".jinja", ".json", ".model", ".py", ".safetensors", ".spm", ".tiktoken")
_ALSO_READ = ("merges.txt", "vocab.txt")


def stamp_of(settings: WorkerSettings) -> Stamp:
    sources = [settings.chat_template, settings.tokenizer]
    if settings.upstream is None:
        sources += [settings.model, settings.base_model or _base_named_by(settings.model)]
        sources += [entry.model for entry in parse_adapters(settings.adapters)]
    return frozenset(mark for source in filter(None, sources) for mark in _marks(source))


def local_path(source: str) -> Path | None:
    """None for a hub id, or a path that is missing. A GGUF folder may be followed by :TAG."""
    paths = map(os.path.expanduser, (source, source.rpartition(":")[0]))
    return next(map(Path, filter(os.path.exists, paths)), None)


def _marks(source: str) -> Iterator[tuple[str, int, int, int, int]]:
    if not (path := local_path(source)):
        return
    within = (f for f in path.glob("*") if f.suffix in _READ or f.name in _ALSO_READ)
    for file in [*within, *path.glob("*/*.gguf")] if os.path.isdir(path) else [path]:  # noqa: PTH112
        with suppress(OSError):
            facts = file.stat()  # `cp -p` of a retrained adapter can keep all of these but ctime
            yield str(file), facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _base_named_by(model: str) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if folder := local_path(model):
            config = json.loads((folder / "adapter_config.json").read_bytes())
            return str(config["base_model_name_or_path"])
    return None
