"""Uploads an input, follows its batch, and writes the results.

The batch's metadata holds the input's hash. So a later run finds the batch, with no state file.
"""

import asyncio
import sys
from functools import partial
from pathlib import Path

import aiohttp

from tokenloom_cli.batch import files
from tokenloom_cli.batch.api import Api, Json
from tokenloom_cli.batch.progress import Display, display
from tokenloom_cli.batch.settings import BatchSettings
from tokenloom_cli.bench.replies import one_line
from tokenloom_cli.bench.server import api_root, key_header
from tokenloom_service.process import ServiceError

_HASH = "tokenloom_input_sha256"
_ENDED = ("completed", "failed", "expired", "cancelled")
_GIVEN_UP = ("failed", "cancelling", "cancelled")
_POLL_SECONDS = 0.5
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=90)


def run_batch(source: Path, target: Path, url: str, settings: BatchSettings) -> bool:
    """Returns whether every line succeeded."""
    try:
        given = files.read_input(source)
        files.check_output(target, source)
        with display() as shown:
            batch, failures = asyncio.run(_run(given, target, url, settings, shown))
    except OSError as error:
        raise ServiceError(f"{error.filename or target}: {error.strerror}") from error
    except KeyboardInterrupt:
        print("Stopped. A batch goes on: run this command again to pick it up.", file=sys.stderr)
        raise
    counts = batch["request_counts"]
    print(
        f"{counts['completed']} of {counts['total']} lines succeeded. The results are in {target}"
    )
    for code, count in failures.counts.most_common():
        example = one_line(failures.examples[code])
        print(f"{count} failed with {one_line(code)}, such as {example}", file=sys.stderr)
    return not counts["failed"]


async def _run(
    given: files.Input, target: Path, url: str, settings: BatchSettings, shown: Display
) -> tuple[Json, files.Failures]:
    headers = key_header(settings.api_key)
    async with aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers) as http:
        api = Api(http, api_root(url), shown.tell)
        batch = await api.retrying(partial(_find, api, given))
        if batch and not settings.fresh:
            shown.tell(f"picking up {batch['id']}, which has this input. --fresh starts a new one")
        else:
            shown.show("uploading")
            file_id = await api.retrying(partial(api.upload, given.path))
            batch = await api.retrying(partial(_create, api, given, file_id, settings))
            shown.tell(f"started {batch['id']}")
        while batch["status"] not in _ENDED:
            shown.show(batch["status"], batch["request_counts"])
            await asyncio.sleep(_POLL_SECONDS)
            batch = await api.retrying(partial(api.json, "GET", f"batches/{batch['id']}"))
        if batch["status"] == "failed":
            raise ServiceError(f"{given.path}: {one_line(batch['errors']['data'][0]['message'])}")
        shown.show("downloading", batch["request_counts"])
        return batch, await _save(api, batch, target)


async def _find(api: Api, given: files.Input) -> Json | None:
    """The newest batch with this input, unless it was given up or its results are gone."""
    async for batch in api.batches():
        if (batch["metadata"] or {}).get(_HASH) == given.sha256:
            ids = filter(None, (batch["output_file_id"], batch["error_file_id"]))
            is_whole = all([await api.has_file(id_) for id_ in ids])
            return batch if is_whole and batch["status"] not in _GIVEN_UP else None
    return None


async def _create(api: Api, given: files.Input, file_id: str, settings: BatchSettings) -> Json:
    # An earlier try may have succeeded, and lost only its reply.
    if (batch := await _find(api, given)) and batch["input_file_id"] == file_id:
        return batch
    body = {
        "input_file_id": file_id,
        "endpoint": given.endpoint,
        "completion_window": settings.completion_window,
        "metadata": {_HASH: given.sha256},
    }
    return await api.json("POST", "batches", json=body)


async def _save(api: Api, batch: Json, target: Path) -> files.Failures:
    with files.scratch_file(target) as output, files.scratch_file(target) as errors:
        for id_, file in ((batch["output_file_id"], output), (batch["error_file_id"], errors)):
            if id_:
                await api.retrying(partial(api.download, id_, file))
                file.seek(0)
        files.write_output(target, (output, errors))
        errors.seek(0)
        return files.count_failures(errors)
