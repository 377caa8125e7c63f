import itertools
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from harness.cluster import TOKENLOOM, Cluster, eventually
from tests.support.upstreams.scripted_upstream import ScriptedUpstream


class Site(Cluster):
    """A registry and a gateway, which tests share by giving their models names of their own."""

    def __enter__(self):
        self._numbers = itertools.count()
        self.http, self.python = self.gateway(healthy=False), self.client()
        self.openai = self.http.openai(strict=False)  # which refuses OpenAI's own completion chunks
        return self

    def new_name(self):
        return f"model-{next(self._numbers)}"

    def front(self, name, url, *flags, **options):
        """Starts a worker for an upstream, and does not wait for it."""
        own = ["--upstream", url, "--registry", self.addresses, "--port", 0]
        return self.start([*TOKENLOOM, "worker", name, *own, *flags], **options)

    def listed(self, worker):
        """The gateway's entry for it, once the Python client agrees."""
        theirs = [w for w in self.http.workers() if w["address"] == worker.address]
        ours = [w.state for w in self.python.workers() if w.address == worker.address]
        agree = theirs and ours and (ours[0] == 1) == (theirs[0]["state"] == "ready")
        return theirs[0] if agree else {}

    def await_state(self, worker, state):
        worker.logged("registered with")
        eventually(lambda: self.listed(worker).get("state") == state)

    def scripted(self, ending, *flags, replicas=1, env=None, **script):
        """A model with a scripted server for each replica. `ending` is the stack that ends them."""
        name = self.new_name()
        servers = [
            ending.enter_context(closing(ScriptedUpstream(**script))) for _ in range(replicas)
        ]
        workers = [self.front(name, server.url, *flags, env=env) for server in servers]
        for worker in workers:
            ending.callback(worker.kill)
            self.await_state(worker, "ready")
        return SimpleNamespace(
            name=name, servers=servers, workers=workers, server=servers[0], worker=workers[0]
        )


@pytest.fixture(scope="session")
def site():
    with Site() as site:
        yield site


@pytest.fixture
def ending():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def plain_model(site):
    with ExitStack() as stack:
        yield site.scripted(stack)


@pytest.fixture
def plain(plain_model):
    """A model whose server has /models and /chat/completions, and tells nothing of itself."""
    usual = plain_model.server.reply
    plain_model.server.seen.clear()
    yield plain_model
    plain_model.server.reply = usual
