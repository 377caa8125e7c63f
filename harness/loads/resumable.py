"""Reads resumable streams, as a caller with a poor connection would."""

import itertools
import json
import time
from contextlib import suppress
from typing import NamedTuple

import httpx2

from harness.cluster import DIRECT

RESUMABLE = {"x-tokenloom-resumable": "true"}
_PASSING = (408, 424, 429, 500, 503, 504)  # TGI gives 424 in place of 5xx


class Event(NamedTuple):
    name: str
    data: object  # parsed, or "[DONE]"
    id: str

    @property
    def is_failure(self):
        return self.name == "response.failed" or "error" in self.data


def connect(url, body, last_id=None, headers=None):
    """A context manager for the response."""
    own = {"last-event-id": last_id} if last_id else RESUMABLE
    body = body | {"stream": True}
    return httpx2.stream("POST", url, json=body, headers=own | (headers or {}), **DIRECT)


def events_in(response):
    """An event counts once its id has come."""
    fields = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        fields[name] = value
        if name == "id":
            data = fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"])
            yield Event(fields.get("event", ""), data, value)
            fields = {}


def read(url, body, last_id=None, headers=None, limit=None):
    """The events of one connection, which is cut after `limit` of them."""
    with connect(url, body, last_id, headers) as response:
        assert response.status_code == 200, response.read()
        return list(itertools.islice(events_in(response), limit))


def follow(gateways, path, body, headers=None, cut=lambda event: False, patience=120):
    """Yields each event of the answer once, whatever is lost on the way.

    `gateways` is a list of URLs, which are tried in turn and may change meanwhile. The connection
    is dropped after any event for which `cut` is true. A refusal raises, and so do `patience`
    seconds with no event.
    """
    last_id, heard_at = None, time.monotonic()
    for attempt in itertools.count():
        trouble, urls, earlier_id = "the connection failed", list(gateways), last_id
        url = urls[attempt % len(urls)] + path
        with suppress(httpx2.TransportError), connect(url, body, last_id, headers) as response:
            if response.status_code != 200:
                trouble = f"{response.status_code} {response.read().decode()}"
                assert response.status_code in _PASSING, trouble
            else:
                for event in events_in(response):
                    if event.is_failure:
                        trouble = str(event.data)
                        break
                    yield event
                    last_id, heard_at = event.id, time.monotonic()
                    if cut(event):
                        break
                else:
                    return
        assert time.monotonic() < heard_at + patience, trouble
        if last_id == earlier_id:
            time.sleep(0.1)


def comparable(events):
    """Their names and data, without what may differ between two connections of one stream."""

    def settled(value):
        if isinstance(value, list):
            return list(map(settled, value))
        if isinstance(value, dict):
            return {key: settled(item) for key, item in value.items() if key not in varying}
        return value

    varying = ("tokenloom_move", "cached_tokens", "completed_at")
    return [(event.name, settled(event.data)) for event in events]
