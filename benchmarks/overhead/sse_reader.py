"""An HTTP client light enough to leave the machine to the gateway: it only counts tokens."""

import asyncio
import json
import time

import httptools

from harness.free_worker import WORD

CHAT = "/v1/chat/completions"

_TOKEN = json.dumps(WORD).encode()


def prose(tokens: int) -> str:
    return "abc " * tokens


def chat_request(prompt_tokens: int, answer_tokens: int, path: str = CHAT) -> bytes:
    """The body suits OpenAI's route and Anthropic's alike."""
    messages = [{"role": "user", "content": prose(prompt_tokens)}]
    body = {"model": "free", "messages": messages, "max_tokens": answer_tokens, "stream": True}
    payload = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(payload)}\r\n\r\n"
    return head.encode() + payload


class Reader(asyncio.Protocol):
    """One connection, for one streamed answer after another."""

    @classmethod
    async def connect(cls, port: int) -> "Reader":
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._parser = httptools.HttpResponseParser(self)

    def ask(self, request: bytes) -> asyncio.Future[int]:
        """Gives the number of events that held a token, and exactly one."""
        self.tokens, self.first_token_seconds, self._unfinished = 0, 0.0, b""
        self._answer = asyncio.get_running_loop().create_future()
        self._asked_at = time.perf_counter()
        self.transport.write(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        *events, self._unfinished = (self._unfinished + body).split(b"\n\n")
        self.tokens += sum(_TOKEN in event for event in events)
        if self.tokens and not self.first_token_seconds:
            self.first_token_seconds = time.perf_counter() - self._asked_at

    def on_message_complete(self) -> None:
        self._answer.set_result(self.tokens)
