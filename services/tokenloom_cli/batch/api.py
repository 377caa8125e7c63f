"""Calls a gateway's routes for files and batches."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import aiohttp
from yarl import URL

from tokenloom_cli.bench.replies import error_message, one_line
from tokenloom_cli.bench.server import Refusal, explain_unreachable
from tokenloom_service.batches import CHUNK_BYTES
from tokenloom_service.process import ServiceError

Json = dict[str, Any]
Result = TypeVar("Result")

_RETRYABLE_STATUSES = (408, 429, 502, 503, 504)
_RETRY_SECONDS = 1


class Unavailable(ServiceError):
    """A failure that a retry may get past."""


class Api:
    def __init__(self, http: aiohttp.ClientSession, root: URL, tell: Callable[[str], None]) -> None:
        self._http, self._root, self._tell = http, root, tell
        self._has_answered = False

    async def retrying(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Retries `work` through any outage, unless the server has never answered: a wrong URL."""
        told = ""
        while True:
            try:
                return await work()
            except Unavailable as error:
                if not self._has_answered:
                    raise
                if str(error) != told:
                    self._tell(f"waiting for {(told := str(error))}")
            await asyncio.sleep(_RETRY_SECONDS)

    async def json(self, method: str, path: str, **options: Any) -> Json:
        async with self._request(method, path, **options) as reply:
            try:
                return dict(await reply.json(content_type=None))
            except (ValueError, TypeError) as error:
                raise ServiceError(f"{self._where(path)}: the reply is not JSON") from error

    async def batches(self) -> AsyncIterator[Json]:
        """The newest first."""
        query = {"limit": "100"}
        while True:
            page = await self.json("GET", "batches", params=query)
            for batch in page.get("data", ()):
                yield batch
            if not page.get("has_more"):
                return
            query["after"] = page["last_id"]

    async def has_file(self, id_: str) -> bool:
        try:
            return bool(await self.json("GET", f"files/{id_}"))
        except Refusal as refusal:
            if refusal.status != 404:
                raise
        return False

    async def upload(self, path: Path) -> str:
        with path.open("rb") as file:
            form = aiohttp.FormData({"purpose": "batch"}, quote_fields=False)
            # aiohttp puts the file's own name in a header too, and fails on one that is not UTF-8.
            file.raw.name = name = one_line(path.name)  # type: ignore[attr-defined]
            form.add_field("file", file, filename=name)
            return str((await self.json("POST", "files", data=form))["id"])

    async def download(self, id_: str, file: IO[bytes]) -> None:
        file.seek(0)
        async with self._request("GET", f"files/{id_}/content") as reply:
            async for data in reply.content.iter_chunked(CHUNK_BYTES):
                file.write(data)

    def _where(self, path: str) -> str:
        return str(self._root / path)  # without the query, which may hold a key

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, server = (self._root / path).with_query(self._root.query), self._root.origin()
        try:
            async with self._http.request(method, url, allow_redirects=False, **options) as reply:
                self._has_answered = True
                if (status := reply.status) != 200:
                    text = (await reply.read()).decode(errors="replace")
                    problem = f"HTTP {status}: {error_message(text) or reply.reason}"
                    if status in _RETRYABLE_STATUSES:
                        raise Unavailable(f"{server}: {problem}")
                    advice = " (see --api-key)" if status == 401 else ""
                    raise Refusal(f"{self._where(path)}: {problem}{advice}", status)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"{server}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it has stopped answering"
    return explain_unreachable(error) or "the connection was lost"
