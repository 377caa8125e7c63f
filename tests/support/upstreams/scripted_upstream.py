"""An OpenAI-compatible server on a thread, whose replies and faults a test writes.

A reply is a list of steps: a dict or DONE is sent as an event, bytes go as they are, an Event is
waited for, and CUT drops the connection. `Status` is a whole reply.
"""

import json
import select
import socket
import threading
from collections import namedtuple
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urljoin

DONE, CUT = "[DONE]", "cut"
USAGE = {"prompt_tokens": 7, "completion_tokens": 5, "total_tokens": 12}

Status = namedtuple("Status", "code body")
Seen = namedtuple("Seen", "path headers body")


def chunk(content=None, finish=None, **delta):
    delta |= {} if content is None else {"content": content}
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def saying(*texts, finish="stop", usage=USAGE):
    counts = [{"choices": [], "usage": usage}] if usage else []
    return [chunk(role="assistant"), *map(chunk, texts), chunk(finish=finish), *counts, DONE]


class ScriptedUpstream:
    def __init__(self, *ids, routes=(), pages=None, **entry):
        self.listing = Status(200, {"data": [{"id": id_, **entry} for id_ in ids or ["theirs"]]})
        self.routes = [urljoin("/v1/", route) for route in ("chat/completions", *routes)]
        self.pages = pages or {}  # what it tells of itself outside /v1, by path
        self.reply = saying("Hello", " there")  # or a function of the body that gives one
        self.seen = []
        self.connections = set()  # of the requests that it is answering
        self.sent_steps = self.probes = self.port = 0
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.script, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        """As if its process had died."""
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        listed = self.path.partition("?")[0] == "/v1/models"
        reply = self.server.script.listing if listed else self._page()
        self.server.script.probes += listed
        self._answer(reply)

    def do_POST(self):
        script = self.server.script
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.partition("?")[0] not in script.routes:
            return self._answer(self._page())
        if {} in body.values():
            return self._answer(Status(400, {"error": "invalid input"}))
        script.connections.add(self.connection)
        script.seen.append(Seen(self.path, self.headers, body))
        self._answer(script.reply(body) if callable(script.reply) else script.reply)
        return script.connections.discard(self.connection)

    def _page(self):
        page = self.server.script.pages.get(self.path)
        return Status(404, "Not Found") if page is None else Status(200, page)

    def _answer(self, reply):
        self.close_connection = True
        with suppress(OSError):
            (self._send_whole if isinstance(reply, Status) else self._stream)(reply)

    def _send_whole(self, reply):
        body = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_response(reply.code)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, steps):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for step in steps:
            if step == CUT:
                return
            if isinstance(step, threading.Event):
                while not step.wait(0.01):
                    if select.select([self.connection], [], [], 0)[0]:  # the caller has left
                        return
                continue
            if not isinstance(step, bytes):
                step = f"data: {step if step == DONE else json.dumps(step)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step))
            self.server.script.sent_steps += 1
        self.wfile.write(b"0\r\n\r\n")
