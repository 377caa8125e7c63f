"""Fetches images, only from the hosts in --image-hosts. No error shows more of a URL than its host.

The gateway can reach places that its callers cannot, and a URL may hold a signature.
"""

import asyncio
import zlib
from collections.abc import Collection, Mapping
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from tokenloom import TokenloomError, __version__
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.internal.rpc.transport import MAX_IMAGE_BYTES
from tokenloom_gateway.limits.gzip_input import ENCODINGS
from tokenloom_gateway.limits.lanes import LANES, Slots
from tokenloom_service.process import describe_connect_error

FETCH_SECONDS = 20  # for all of a request's images
MAX_REDIRECTS = 3
# Parsing a URL holds the event loop, and urllib and yarl keep the latest ones in caches.
MAX_URL_CHARS = 2**14

_REQUESTS_AT_ONCE, _WAITING_REQUESTS = 16, 256
_WAITING_BYTES = 256 * 2**20  # of one caller's bodies, if all are of one size
_IMAGES_AT_ONCE = 4  # of one request
_REDIRECTS = (301, 302, 303, 307, 308)
_KEPT_IN_URLS = "%/?:@!$&'()*+,;=[]"
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/gif",  # or a CDN may choose AVIF
    "Accept-Encoding": "identity",
    "User-Agent": f"tokenloom/{__version__}",
}


class Budget:
    """The bytes that a request's images may still take."""

    def __init__(self) -> None:
        self.left_bytes = MAX_IMAGE_BYTES

    def spend(self, size_bytes: int, field: str) -> None:
        self.check(size_bytes, field)
        self.left_bytes -= size_bytes

    def check(self, size_bytes: int, field: str) -> None:
        if size_bytes > self.left_bytes:
            problem = f"takes the request past the limit of {MAX_IMAGE_BYTES} bytes of images"
            raise invalid(field, problem, Reason.IMAGE_TOO_LARGE)


class ImageFetcher:
    def __init__(self, hosts: Collection[tuple[str, int]]) -> None:
        self._hosts = hosts
        self._places = Slots(
            _REQUESTS_AT_ONCE, spare=_REQUESTS_AT_ONCE, what="requests that fetch images"
        )

    async def fetch(self, urls: Mapping[str, str], budget: Budget, held_bytes: int) -> list[bytes]:
        """`urls` are by field, and the files come in the same order.

        `held_bytes` is the size of the request, which stays in memory while it waits its turn.
        """
        allowed = await LANES.run(
            sum(map(len, urls.values())),
            lambda: {field: self._allowed(url, field) for field, url in urls.items()},
        )
        release = await self._places.acquire(min(_WAITING_REQUESTS, _WAITING_BYTES // held_bytes))
        try:
            deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
            async with _new_session() as http, asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(self._fetch(http, url, field, budget, deadline))
                    for field, url in allowed.items()
                ]
        except* TokenloomError as errors:
            raise errors.exceptions[0] from None
        finally:
            release()
        return [task.result() for task in tasks]

    async def _fetch(
        self, http: aiohttp.ClientSession, url: URL, field: str, budget: Budget, deadline: float
    ) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                for _ in range(MAX_REDIRECTS + 1):
                    async with http.get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS or "location" not in reply.headers:
                            return await _read(reply, field, budget)
                        url = self._allowed(reply.headers["location"], field, redirected_from=url)
            problem = f"it redirected more than {MAX_REDIRECTS} times"
        except TimeoutError:
            problem = f"it took longer than the limit of {FETCH_SECONDS} s"
        except aiohttp.ClientConnectorCertificateError as error:  # which may have no os_error
            problem = f"the TLS handshake failed: {error.certificate_error}"
        except aiohttp.ClientSSLError as error:
            problem = f"the TLS handshake failed: {error.os_error}"
        except aiohttp.ClientConnectorError as error:
            problem = describe_connect_error(error) or "it cannot be reached"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, zlib.error):
            problem = "its reply was damaged or cut short"
        raise _failed(field, url, problem)

    def _allowed(self, text: str, field: str, redirected_from: URL | None = None) -> URL:
        verb = "redirects to" if redirected_from else "is"
        if len(text) > MAX_URL_CHARS:
            problem = f"{verb} neither a data URL nor a URL of up to {MAX_URL_CHARS} characters"
            raise invalid(field, problem, Reason.INVALID_IMAGE)
        if not (url := _parsed(text, redirected_from)):
            problem = f"{verb} neither a data URL nor an http(s) URL with no user name"
            raise invalid(field, problem, Reason.INVALID_IMAGE)
        if (url.raw_host, url.port) not in self._hosts:
            problem = (
                f"{verb} a URL at {quoted(url.raw_authority)}, which is not in the gateway's "
                "--image-hosts. Send the image as a data URL"
            )
            raise invalid(field, problem, Reason.IMAGE_HOST_NOT_ALLOWED)
        return url


def _parsed(text: str, base: URL | None) -> URL | None:
    """The path and query keep their spelling, on which a signature depends."""
    try:
        parts = urlsplit(urljoin(str(base), text) if base else text.strip())
        origin = URL(f"{parts.scheme}://{parts.netloc}")
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or not origin.host:
            return None
        rest = parts.path + (f"?{parts.query}" if parts.query else "")
        return URL(f"{origin.origin()}{quote(rest, _KEPT_IN_URLS)}", encoded=True)
    except ValueError:
        return None


def _new_session() -> aiohttp.ClientSession:
    """It reads no proxy variables and no .netrc, and keeps nothing between callers."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_IMAGES_AT_ONCE),
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        trust_env=False,
    )


async def _read(reply: aiohttp.ClientResponse, field: str, budget: Budget) -> bytes:
    if reply.status != 200:
        raise _failed(field, reply.url, f"it answered HTTP {reply.status}")
    budget.check(reply.content_length or 0, field)
    data = bytearray()
    async for piece in reply.content.iter_any():
        budget.spend(len(piece), field)
        data += piece
    if reply.headers.get("content-encoding", "").lower() not in ENCODINGS:
        return bytes(data)
    budget.left_bytes += len(data)  # an object store sends a file as it was stored, though unasked
    inflate = zlib.decompressobj(_GZIP_OR_ZLIB).decompress
    whole = await asyncio.to_thread(inflate, data, budget.left_bytes + 1)
    budget.spend(len(whole), field)
    return whole


def _failed(field: str, url: URL, problem: str) -> TokenloomError:
    problem = f"cannot be fetched from {quoted(url.raw_authority)}: {problem}"
    return invalid(field, problem, Reason.IMAGE_FETCH_FAILED)
