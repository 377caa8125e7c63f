"""--image-hosts. Both web servers are the test's own, and the unlisted one must hear nothing."""

import asyncio
import gzip
from contextlib import closing

import openai
import pytest

from harness.loads import resumable
from tests.support.pictures import BLUE, RED, WebServer, image_part, user
from tokenloom import TokenloomError
from tokenloom.internal.rpc.callers import current_caller
from tokenloom_gateway.dialects.common.images.fetching import Budget, ImageFetcher
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_service.process import ServiceError

TOO_MANY = 24 * 2**20 + 1
SECRET = "?signature=a%2Fb%7E"


def ask(site, *urls):
    return site.openai.chat.completions.create(model="sees", messages=user(*map(image_part, urls)))


def test_a_listed_host(site):
    site.web.offer(f"/red%20one{SECRET}", RED, content_type="text/plain")
    moved = site.web.offer("/moved", status=302, location=f"red one{SECRET}", set_cookie="a=b")
    packed = site.web.offer("/packed", gzip.compress(BLUE), content_encoding="gzip")

    ask(site, moved, packed)

    assert site.arrived() == user(image_part(RED), image_part(BLUE))
    assert not any({"authorization", "cookie"} & set(map(str.lower, h)) for _, h in site.web.seen)


def refusals(web, other):
    elsewhere = other.offer(f"/a{SECRET}", RED)
    bomb = gzip.compress(RED + bytes(TOO_MANY), 1)
    yield elsewhere, "image_host_not_allowed", f"{other.address}.* --image-hosts"
    yield web.offer("/out", status=307, location=elsewhere), "image_host_not_allowed", "redirects"
    yield f"http://{web.address}@{other.address}/a", "invalid_image", "no user name"
    yield f"ftp://{other.address}/a", "invalid_image", "http"
    yield f"http://{web.address}/{'é' * 2**14}", "invalid_image", "16384 characters"
    yield web.offer("/loop", status=301, location="/loop"), "image_fetch_failed", "3 times"
    yield f"http://{web.address}/none{SECRET}", "image_fetch_failed", "HTTP 404"
    yield f"https://{web.address}/a{SECRET}", "image_fetch_failed", "TLS"
    yield web.offer("/cut", RED, content_length=9999), "image_fetch_failed", "cut short"
    yield web.offer("/page", b"<html>"), "invalid_image", "HTML"
    yield web.offer("/declared", None, content_length=TOO_MANY), "image_too_large", "25165824"
    yield web.offer("/long", bytes(TOO_MANY)), "image_too_large", "25165824"
    yield web.offer("/bomb", bomb, content_encoding="gzip"), "image_too_large", "25165824"


def test_what_is_refused(site):
    for url, code, words in refusals(site.web, site.other):
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            ask(site, url)

        assert (refusal.value.code, refusal.value.param) == (code, "messages[0].content[0]")
        assert "signature" not in refusal.value.message + site.gateway.log


@pytest.mark.slow
def test_a_host_that_stalls(site):
    with pytest.raises(openai.BadRequestError, match="longer than the limit of 5 s"):
        ask(site, site.web.offer("/never", None))


def test_a_stream_is_not_resumed_with_other_bytes(site):
    url = f"{site.gateway.url}/v1/chat/completions"
    messages = user(image_part(site.web.offer("/changing", RED)))
    body = {"model": "sees", "messages": messages, "stream": True}
    events = resumable.read(url, body)

    rest = resumable.read(url, body, events[1].id)
    site.web.offer("/changing", BLUE)
    headers = {"last-event-id": events[1].id}
    error = site.gateway.post("/v1/chat/completions", body, headers=headers).json()["error"]

    assert resumable.comparable(rest) == resumable.comparable(events[2:])
    assert error["code"] == "request_changed" and "now gives other bytes" in error["message"]


def test_large_bodies_that_wait_for_a_stalled_host_are_few_and_stop_no_other_key():
    async def crowd(web):
        fetcher = ImageFetcher({web.server_address})
        never, red = web.offer("/never", None), web.offer("/red", RED)
        stalled = [fetcher.fetch({"it": never}, Budget(), 32 * 2**20) for _ in range(16 + 8 + 1)]
        *tasks, last = map(asyncio.create_task, stalled)
        with pytest.raises(TokenloomError, match="8 requests that fetch images are waiting"):
            await last
        current_caller.set("another")
        assert await fetcher.fetch({"it": red}, Budget(), 100) == [RED]
        assert not any(task.done() for task in tasks)

    with closing(WebServer()) as web:
        asyncio.run(crowd(web))


def test_hosts_as_people_write_them():
    listed = "CDN.example.com, https://b.example/,c.example:9000,[::1]:81"

    assert not GatewaySettings().image_addresses()
    assert GatewaySettings(image_hosts=listed).image_addresses() == {
        *(("cdn.example.com", 80), ("cdn.example.com", 443)),
        *(("b.example", 443), ("c.example", 9000), ("::1", 81)),
    }
    for entry in ("*", "*.example.com", "a.example/cats", "a.example:99999"):
        with pytest.raises(ServiceError, match="--image-hosts"):
            GatewaySettings(image_hosts=entry).image_addresses()
