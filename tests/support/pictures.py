"""Image files for tests, and a web server that has some."""

import base64
import random
import struct
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

from PIL import Image


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour):
    return saved(Image.new("RGB", (8, 6), colour))


def noise(size_bytes):
    """A PNG of about that size."""
    side = int((size_bytes / 3) ** 0.5)
    pixels = random.Random(0).randbytes(3 * side * side)
    return saved(Image.frombytes("RGB", (side, side), pixels), compress_level=0)


def claiming(width, height):
    """A tiny PNG whose header claims that size."""
    small, header = plain("red"), b"IHDR" + struct.pack("!IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return small[:12] + header + zlib.crc32(header).to_bytes(4) + small[33:]


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{encoded(data)}"


def image_part(data_or_url, **more):
    url = data_or_url if isinstance(data_or_url, str) else data_url(data_or_url)
    return {"type": "image_url", "image_url": {"url": url, **more}}


def text_part(text):
    return {"type": "text", "text": text}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


RED, BLUE = plain("red"), plain("blue")


class WebServer(ThreadingHTTPServer):
    """`pages` has a status, headers and a body for each path. A body of None never comes."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.seen = {}, []
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def offer(self, path, body=b"", status=200, **headers):
        self.pages[path] = status, headers, body
        return f"http://{self.address}{path}"

    def close(self):
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        status, headers, body = self.server.pages.get(self.path, (404, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with suppress(OSError):
            self.rfile.read(1) if body is None else self.wfile.write(body)
