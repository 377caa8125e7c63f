"""The input and the output on this machine."""

import hashlib
import heapq
import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import fsync
from pathlib import Path
from typing import IO

from tokenloom_service.batches import ENDPOINTS, MAX_FILE_BYTES, MAX_LINES
from tokenloom_service.process import ServiceError
from tokenloom_store.batches import jsonl

_LINE_NUMBER = re.compile(rb'\{"id":"[^"]*","line":(\d+)')


@dataclass(frozen=True)
class Input:
    path: Path
    sha256: str
    endpoint: str


@dataclass
class Failures:
    counts: Counter[str] = field(default_factory=Counter)  # by code
    examples: dict[str, str] = field(default_factory=dict)  # the first message of each code


def read_input(path: Path) -> Input:
    """Refuses what the server would refuse as a whole, before it is uploaded."""
    if path.exists() and not path.is_file():
        raise ServiceError(f"{path} is not a regular file, and a batch's input is read twice")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ServiceError(f"{path} is larger than the limit of {MAX_FILE_BYTES} bytes: split it")
    with path.open("rb") as file:
        if error := jsonl.format_error(file.peek()):
            raise ServiceError(f"{path}: {error.message}")
        endpoint = _endpoint_of(path, file)
        file.seek(0)
        return Input(path, hashlib.file_digest(file, "sha256").hexdigest(), endpoint)


def check_output(target: Path, source: Path) -> None:
    """Checked before the batch runs, so that hours of results have somewhere to go."""
    if target.exists() and not target.is_file():
        raise ServiceError(f"{target} is not a regular file: name one for the results")
    if any(path.exists() and path.samefile(source) for path in (target, _partial(target))):
        raise ServiceError(f"{target} would overwrite the input: name another file for the results")
    try:
        scratch_file(target).close()
    except OSError as error:
        raise ServiceError(f"cannot write {target}: {error.strerror}") from error


def scratch_file(target: Path) -> IO[bytes]:
    """Beside the output, since /tmp may be in memory. It has no name, so a kill leaves nothing."""
    return tempfile.TemporaryFile(dir=target.resolve().parent)


def write_output(target: Path, results: Iterable[IO[bytes]]) -> None:
    """Merges files that are each in the input's order, and replaces `target` atomically."""
    partial = _partial(target)
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            file.writelines(heapq.merge(*results, key=_number_of))
            file.flush()
            fsync(file.fileno())
        partial.replace(target.resolve())
    finally:
        partial.unlink(missing_ok=True)


def count_failures(errors: IO[bytes]) -> Failures:
    failures = Failures()
    for line in errors:
        error = json.loads(line)["error"]
        failures.counts[error["code"]] += 1
        failures.examples.setdefault(error["code"], error["message"])
    return failures


def _endpoint_of(path: Path, file: io.BufferedReader) -> str:
    """The commonest `url`, so that a typo in the first line fails only that line."""
    urls: Counter[str] = Counter()
    lines, first_problem = 0, ""
    for number, raw in enumerate(jsonl.split(file, file.peek()), 1):
        if (lines := lines + bool(raw)) > MAX_LINES:
            raise ServiceError(f"{path}: {jsonl.TOO_MANY_LINES.message}")
        try:
            if raw and (url := jsonl.read_object(raw).get("url")) in ENDPOINTS:
                urls[url] += 1
        except jsonl.BadLine as bad:
            first_problem = first_problem or f". Line {number}: {bad.error.message}"
    if not lines:
        raise ServiceError(f"{path}: {jsonl.NO_LINES.message}")
    if not urls:
        raise ServiceError(
            f'{path}: no line is like {{"custom_id": "1", "method": "POST", "url": URL, "body": '
            f"{{...}}}}, with one of {', '.join(ENDPOINTS)} as the URL{first_problem}"
        )
    return urls.most_common(1)[0][0]


def _partial(target: Path) -> Path:
    return target.resolve().with_name(f".{target.resolve().name}.partial")


def _number_of(result: bytes) -> int:
    return int(match[1]) if (match := _LINE_NUMBER.match(result)) else 0
