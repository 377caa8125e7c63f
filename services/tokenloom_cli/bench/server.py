"""Talks to one OpenAI-compatible server."""

import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from tokenloom.internal.rpc.security import clean_token
from tokenloom_cli.bench.replies import Answer, BadReply, error_message, one_line, read_answer
from tokenloom_service.process import ServiceError, describe_connect_error


class Refusal(ServiceError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class RequestForm:
    """The parts of a request that not every server takes."""

    chat: bool
    ignore_eos: bool
    usage: bool


def key_header(api_key: str | None) -> dict[str, str]:
    try:
        return {"Authorization": f"Bearer {clean_token(api_key)}"} if api_key else {}
    except ValueError as error:
        raise ServiceError(f"--api-key: {error}") from error


def api_root(typed: str) -> URL:
    """The URL that `models` and `completions` are under, from any usual way to write it."""
    typed = typed.strip()
    try:
        url = URL(typed if "://" in typed else f"http://{typed}")
        if url.user or url.password:
            raise ServiceError("a URL cannot hold credentials: use --api-key")
        if url.scheme not in ("http", "https") or not url.host or url.host.isdigit():
            raise ValueError
        url.host.encode("idna")  # or the resolver raises, for an empty or overlong label
    except ValueError:
        raise ServiceError(f"{typed!r} is not a URL such as http://localhost:8000/v1") from None
    path = re.sub(r"/(chat/completions|completions|models)$", "", url.path.rstrip("/"))
    return url.with_path(path if re.search(r"/v\d", path) else f"{path}/v1").with_query(url.query)


class Server:
    def __init__(self, http: aiohttp.ClientSession, root: URL, fields: Mapping[str, Any]) -> None:
        self.url = str(root.with_query(None))  # a query may hold a key
        self._http, self._root, self._fields = http, root, fields

    async def first_model(self) -> str:
        async with self._request("GET", "models") as response:
            listing = await response.read()
            try:
                return str(json.loads(listing)["data"][0]["id"])
            except (ValueError, TypeError, LookupError) as error:
                raise BadReply("it lists no model. Name one with --model") from error

    async def ask(self, model: str, prompt: str, max_tokens: int, form: RequestForm) -> Answer:
        body: dict[str, Any] = {"model": model, "max_tokens": max_tokens, "stream": True}
        if form.chat:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        if form.ignore_eos:
            body["ignore_eos"] = True
        if form.usage:
            body["stream_options"] = {"include_usage": True}
        path = "chat/completions" if form.chat else "completions"
        sent_at = time.perf_counter()
        async with self._request("POST", path, {**body, **self._fields}) as response:
            return await read_answer(response.content.iter_any(), sent_at)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Whatever goes wrong, here or while the reply is read, becomes one line."""
        url, where = (self._root / path).with_query(self._root.query), f"{self.url}/{path}"
        try:
            async with self._http.request(method, url, json=body, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise Refusal(f"{where}: {await _explain_status(reply)}", reply.status)
                yield reply
        except (BadReply, aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise ServiceError(f"{where}: {_explain_failure(error)}") from error


async def _explain_status(reply: aiohttp.ClientResponse) -> str:
    if target := reply.headers.get("location"):
        return f"HTTP {reply.status}: moved to {one_line(target)}"
    body = (await reply.read()).decode(errors="replace")
    message = error_message(body) or one_line(reply.reason or "")
    return f"HTTP {reply.status}: {message}" + (" (see --api-key)" if reply.status == 401 else "")


def explain_unreachable(error: Exception) -> str | None:
    """Why no HTTP exchange with the server is possible. None for any other failure."""
    match error:
        case aiohttp.ClientSSLError():
            return f"TLS failed: {error.os_error}"
        case aiohttp.ClientConnectorError():
            return f"cannot connect: {describe_connect_error(error)}"
        case aiohttp.ClientResponseError():
            return "the reply is not HTTP/1.1. Is this a gRPC port?"
    return None


def _explain_failure(error: Exception) -> str:
    match error:
        case aiohttp.ConnectionTimeoutError():
            return "cannot connect: no answer within --timeout"
        case TimeoutError():
            return "silent for longer than --timeout"
        case aiohttp.ClientPayloadError():
            return "the stream was cut short"
        case aiohttp.ServerDisconnectedError():
            return "the server closed the connection without a reply"
    return explain_unreachable(error) or one_line(str(error))
