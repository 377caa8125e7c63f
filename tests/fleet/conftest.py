import threading
from contextlib import closing

import pytest

from tests.support.upstreams.scripted_upstream import ScriptedUpstream, chunk, saying


class Engine(ScriptedUpstream):
    """Each model answers with its own id. A message "Wait" then hangs until `release` is set."""

    def __init__(self):
        super().__init__("v1", "v2", "other", "third")
        self.release = threading.Event()
        self.reply = self._reply

    def entry(self, name, model, **options):
        return {"name": name, "model": model, "upstream": self.url, **options}

    def _reply(self, body):
        if body["messages"][-1]["content"] == "Wait":
            return [chunk(body["model"]), self.release, *saying(" to the end")[1:]]
        return saying(body["model"])


@pytest.fixture(scope="module")
def engine():
    with closing(Engine()) as engine:
        yield engine
