"""Ways to send a row of benchmarks.costs to a gateway."""

import http.client
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any

import grpc

from harness.cluster import Gateway
from harness.loads.raw_http import MIB, connect, head, reply
from harness.loads.streams import channel_to
from tokenloom.v1 import generate_pb2 as pb

KEY = "k"
UNREAD_SECONDS = 5

# A row builds its input first, and returns what sends it. That gives the outcome.
Send = Callable[[Gateway], str]
Row = Callable[[], Send]


def compact(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()


def post(path: str, body: Callable[[], Any], at_once: int = 1, rounds: int = 1) -> Row:
    def send_one(gateway: Gateway, payload: bytes) -> tuple[str, int]:
        with closing(http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=600)) as link:
            link.request("POST", path, payload, {"authorization": f"Bearer {KEY}"})
            response = link.getresponse()
            if response.status == 200:
                return "200", sum(map(len, iter(lambda: response.read(MIB), b"")))
            error = json.load(response)["error"]
            return f"{response.status} {error['code'] if isinstance(error, dict) else ''}", 0

    def send(gateway: Gateway, payload: bytes) -> str:
        with ThreadPoolExecutor(at_once) as pool:
            sent = list(pool.map(lambda _: send_one(gateway, payload), range(at_once * rounds)))
        size = max(size for _, size in sent)
        statuses = ", ".join(Counter(status for status, _ in sent))
        return statuses + (f", {size / 1e6:.0f} MB" if size > MIB else "")

    def row() -> Send:
        payload = compact(body())
        return lambda gateway: send(gateway, payload)

    return row


def raw(request: Callable[[], bytes], connections: int = 1, reads: bool = True) -> Row:
    """Without `reads`, the connections are held open for a while, and nothing is read."""

    def send(gateway: Gateway, data: bytes) -> str:
        with ExitStack() as stack, ThreadPoolExecutor(min(connections, 64)) as pool:
            links = [stack.enter_context(connect(gateway.port)) for _ in range(connections)]

            def write(link: Any) -> None:
                link.settimeout(UNREAD_SECONDS)
                with suppress(OSError):
                    link.sendall(data)

            list(pool.map(write, links))
            if reads:
                return ", ".join({str(reply(link)[0]) for link in links})
            time.sleep(UNREAD_SECONDS)
            return "unread"

    def row() -> Send:
        data = request()
        return lambda gateway: send(gateway, data)

    return row


def posted(path: str, body: Any) -> bytes:
    payload = compact(body)
    headers = (f"Authorization: Bearer {KEY}", f"Content-Length: {len(payload)}")
    return head("POST", path, *headers) + payload


def call(
    method: str, message: Callable[[], bytes], key: str = KEY, at_once: int = 1, **options: Any
) -> Row:
    def send(gateway: Gateway, data: bytes) -> str:
        with channel_to(gateway.grpc_address, ("grpc.max_receive_message_length", -1)) as channel:
            begin = channel.unary_unary(method).future
            metadata = [("authorization", f"Bearer {key}")]
            calls = [begin(data, metadata=metadata, **options) for _ in range(at_once)]
            return ", ".join({each.code().name for each in calls})

    def row() -> Send:
        data = message()
        return lambda gateway: send(gateway, data)

    return row


def unread_stream(commands: Callable[[], Iterator[pb.GenerateRequest]]) -> Row:
    def send(gateway: Gateway) -> str:
        done = threading.Event()

        def write() -> Iterator[bytes]:
            yield from (command.SerializeToString() for command in commands())
            done.wait()

        # Without the probe, the client's own buffer does not grow to hold the replies.
        with channel_to(gateway.grpc_address, ("grpc.http2.bdp_probe", 0)) as channel:
            begin = channel.stream_stream("/tokenloom.v1.GenerateService/Generate")
            stream = begin(write(), metadata=[("authorization", f"Bearer {KEY}")])
            with suppress(grpc.FutureTimeoutError):
                stream.exception(2 * UNREAD_SECONDS)
            done.set()
            return stream.code().name if stream.done() else "unread"

    return lambda: send
