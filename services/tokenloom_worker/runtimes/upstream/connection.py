"""HTTP calls to the upstream."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import aiohttp
import pydantic
from pydantic_core import to_json

from tokenloom_worker.runtimes.upstream import errors
from tokenloom_worker.runtimes.upstream.address import Address

_JSON = "application/json"
_CONNECT_SECONDS = 10
_MAX_ERROR_BYTES = 2**16
_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError)
_INPUT_FIELDS = {"chat/completions": "messages", "completions": "prompt", "embeddings": "inputs"}
_INPUT_FIELDS |= {"../api/chat": "messages", "../api/generate": "prompt", "../api/embed": "inputs"}
_INPUT_FIELDS |= {"rerank": "texts"}

Shape = TypeVar("Shape", bound=pydantic.BaseModel)


class Connection:
    """It reads no proxy variables, and sends nothing of a caller's headers."""

    def __init__(self, address: Address) -> None:
        self.name = f"the upstream at {address}"
        self._address = address
        self._http = aiohttp.ClientSession(
            # Admission is the only limit. Nothing is reused, because llama.cpp drops a connection
            # after a stream, sometimes under the next request.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            headers={"Accept-Encoding": "identity", **address.headers},  # gzip holds events back
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._http.close()

    @asynccontextmanager
    async def open(self, route: str, body: object = None) -> AsyncIterator[aiohttp.StreamReader]:
        """Whatever goes wrong, here or while the reply is read, becomes a TokenloomError.

        Leaving early closes the connection, which is how an upstream learns of a cancellation.
        """
        try:
            async with self._request(route, body) as reply:
                if reply.status != 200:
                    raise errors.Refusal(await _error_text(reply), reply.status)
                yield reply.content
        except errors.Refusal as refusal:
            message, field = self._address.redact(refusal.message), _INPUT_FIELDS.get(route, "")
            raise errors.from_refusal(refusal, self.name, message, field) from None
        except _FAULTS as error:
            raise errors.broken(f"{self.name} {errors.explain(error)}") from None

    async def call(self, shape: type[Shape], route: str, body: object = None) -> Shape:
        async with self.open(route, body) as content:
            return parse(shape, (await content.read()).decode(errors="replace"))

    async def has_route(self, route: str, body: object) -> bool:
        """`body` must be one that the route refuses, so that asking costs the engine nothing."""
        try:
            async with self._request(route, body) as reply:
                return reply.status not in (404, 405, 501)
        except aiohttp.ServerDisconnectedError:  # a handler that takes any path has raised
            return False
        except _FAULTS as error:
            raise errors.broken(f"{self.name} {errors.explain(error)}") from None

    @asynccontextmanager
    async def _request(self, route: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "GET" if body is None else "POST", self._address.of(route)
        data = None if body is None else aiohttp.BytesPayload(to_json(body), content_type=_JSON)
        # A redirect could carry prompts to another host.
        async with self._http.request(method, url, data=data, allow_redirects=False) as reply:
            yield reply


def parse(shape: type[Shape], text: str) -> Shape:
    """For use inside `Connection.open`."""
    try:
        return shape.model_validate_json(text)
    except pydantic.ValidationError:
        raise errors.Refusal(text, unreadable=True) from None


async def _error_text(reply: aiohttp.ClientResponse) -> str:
    if 300 <= reply.status < 400:
        return f"moved to {reply.headers.get('location', 'nowhere').partition('?')[0]}"
    body = b""
    while more := await reply.content.read(_MAX_ERROR_BYTES - len(body)):
        body += more
    return body.decode(errors="replace") or reply.reason or ""
