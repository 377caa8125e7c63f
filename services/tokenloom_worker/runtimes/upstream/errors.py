"""What went wrong at the upstream, as one of our failures, in the upstream's own words."""

import html
import json
import re
from typing import Any

import aiohttp

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom_service.process import describe_connect_error

_MAX_QUOTE_CHARS = 500
_DATA_URL = re.compile(r"data:image/\w+;base64,[\w+/=]*")  # a server may quote the request
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum model length"
    r"|(prompt|input)( \(\d+ tokens\))? is too (long|large)",
    re.IGNORECASE,
)


class Refusal(Exception):
    """A reply with an error's status, or an error event in a stream, which may have none."""

    def __init__(self, body: str, status: int | None = None, unreadable: bool = False) -> None:
        try:
            error = json.loads(body)
        except (ValueError, RecursionError):
            error = _without_markup(body)
        while isinstance(error, dict) and error.get("error"):
            error = error["error"]
        details: dict[str, Any] = error if isinstance(error, dict) else {}
        said = details.get("message") or details.get("detail") or details.get("text") or error
        code = details.get("code")
        self.status = status or (code if isinstance(code, int) and 400 <= code < 600 else None)
        self.message = " ".join(_DATA_URL.sub("[image]", str(said)).split()) or "no message"
        if unreadable:
            self.message = f"its reply is not in OpenAI's form: {self.message}"
        self.overflows = bool(_CONTEXT_OVERFLOW.search(f"{self.message} {code}"))
        self.param = str(details.get("param") or "")


class Disagreement(Exception):
    """The engine does not suit a tokenizer. The message is a clause: "it has 100 tokens"."""


def broken(problem: str) -> TokenloomError:
    """A fault that another replica may not have."""
    return Reason.UPSTREAM_FAILED.error(problem)


def unsupported(field: str, why: str = "") -> TokenloomError:
    problem = f"is not supported by this model's upstream server{why and ': '}{why}"
    return failures.invalid(field, problem, Reason.UNSUPPORTED_PARAMETER)


def from_refusal(refusal: Refusal, who: str, message: str, input_field: str) -> TokenloomError:
    """`message` is the refusal's, made fit to be shown."""
    status, message = refusal.status, message[:_MAX_QUOTE_CHARS]
    said = f"{who} answered HTTP {status}: {message}" if status else f"{who} failed: {message}"
    if status in (401, 403):  # our key, so not the caller's fault
        return Reason.UPSTREAM_UNAUTHORIZED.error(f"{said} (see --upstream-api-key)")
    if status == 429:
        return failures.overloaded(said)
    is_read_whole = input_field in ("inputs", "texts")  # if too long, llama.cpp says 500
    if refusal.overflows and (status in (None, 400, 413, 422) or is_read_whole):
        problem = f"too long for the context: {said}"
        return failures.invalid(input_field, problem, Reason.CONTEXT_LENGTH_EXCEEDED)
    if status == 413:
        return Reason.REQUEST_TOO_LARGE.error(said)
    if status in (400, 422):
        field = refusal.param if re.fullmatch(r"[\w.\[\]]{1,64}", refusal.param) else ""
        return Reason.UPSTREAM_REFUSED.error(said, field)
    if status == 501:
        return Reason.UNSUPPORTED_OPERATION.error(said)
    if status in (404, 405):
        return Reason.UPSTREAM_NOT_FOUND.error(said)
    return broken(said)


def explain(error: Exception) -> str:
    """For a fault of the connection. The text follows the upstream's name, and quotes no URL."""
    match error:
        case aiohttp.ClientSSLError():
            return f"failed the TLS handshake: {error.os_error}"
        case aiohttp.ClientConnectorError():
            return f"cannot be reached: {describe_connect_error(error)}"
        case aiohttp.ConnectionTimeoutError():
            return "cannot be reached: it does not answer"
        case aiohttp.ClientResponseError() | aiohttp.http.HttpProcessingError():
            return "sent something that is not HTTP/1.1"
    return "closed the connection before its reply was complete"


def _without_markup(page: str) -> str:
    if not page.lstrip().startswith("<"):
        return page
    title = re.search(r"<title>([^<]+)", page, re.IGNORECASE)
    return html.unescape(title[1] if title else re.sub(r"<[^<>]*>", " ", page))
