"""A small model hub on loopback, whose files can be refused, cut off or held."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
CUT, HOLD = "cut", "hold"  # after half of the body: close the connection, or wait for `release`


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories, cache):
        """`repositories` gives each name in org/ its files' contents, by path."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.cache = repositories, cache
        self.faults = {}  # from a path, or "api", to a status, CUT or HOLD
        self.release = threading.Event()

    @property
    def env(self):
        """For a process that is to use this hub, and no other."""
        proxies = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
        return proxies | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.cache),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
        }

    def partial_files(self):
        return sorted(self.cache.glob("**/*.incomplete"))


@contextmanager
def running_hub(repositories, cache):
    with Hub(repositories, cache) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,)).start()
        try:
            yield hub
        finally:
            hub.release.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, name, kind, revision, file = [*path.strip("/").split("/", 4), "", "", "", ""][:5]
        commit = COMMITS.get(revision or "main") or revision
        files = self.server.repositories.get(name)
        fault = self.server.faults.get(file if kind == "resolve" else "api")
        if name == "gated":
            self.reply(403, error="GatedRepo")
        elif files is None:
            self.reply(404, error="RepoNotFound")
        elif commit not in COMMITS.values():
            self.reply(404, error="RevisionNotFound")
        elif isinstance(fault, int):
            self.reply(fault)
        elif kind == "resolve":
            self.reply(200, files[file], commit=commit, fault=fault)
        elif kind == "tree":
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": "c"} for f in files]
            self.reply(200, json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": file} for file in files]
            about = {"id": f"org/{name}", "sha": commit, "siblings": siblings}
            self.reply(200, json.dumps(about).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"{}", error="", commit="", fault=None):
        self.send_response(status)
        etag = hashlib.sha1(self.path.encode()).hexdigest()
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": etag}
        for name, text in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, text)
        self.end_headers()
        if self.command == "HEAD":
            return
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if fault == HOLD:
                self.server.release.wait()
            if fault != CUT:
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
