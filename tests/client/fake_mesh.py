"""A dispatcher with a clock that a test moves, and links on which a test plays the workers."""

from tokenloom.internal.mesh.dispatch.call import Call
from tokenloom.internal.mesh.dispatch.dispatcher import Dispatcher
from tokenloom.internal.mesh.dispatch.link import Link
from tokenloom.internal.mesh.dispatch.links import TICK_SECONDS, Links
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.directory import Directory
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_RESUME, Model
from tokenloom.v1.registry_pb2 import WORKER_STATE_READY, WatchResponse, Worker

REPLICA_WAIT = 10
SEED = 7


class FakeLink(Link):
    def __init__(self, mesh, route):
        super().__init__(route)
        self.mesh = mesh
        self.sent = []
        self.closed = False

    def send(self, request):
        self.sent.append(request)

    def close(self):
        self.closed = True

    def commands(self, kind):
        return [getattr(request, kind) for request in self.sent if request.HasField(kind)]

    def say(self, **response):
        self.mesh.dispatcher.take_response(self, pb.GenerateResponse(**response))

    def die(self):
        self.mesh.dispatcher.lose(self, Reason.UNREACHABLE.error(f"{self.endpoint} died"))


class Caller:
    """One generation: what its caller has been sent, and what its current worker can say."""

    def __init__(self, mesh, start):
        self.mesh = mesh
        self.events = []
        self.call = Call(start, self.events.append, mesh.now)

    @property
    def link(self):
        return next((k for k in self.mesh.links if self.call in k.calls.values()), None)

    @property
    def worker(self):
        return self.link and self.link.endpoint

    @property
    def start(self):
        """As the current worker got it."""
        return next(r.start for r in self.link.sent if r.id == self.call.id and r.HasField("start"))

    @property
    def kinds(self):
        return [event.WhichOneof("kind") for event in self.events]

    @property
    def failure(self):
        return self.events[-1].failed.reason if self.events else ""

    def tell(self, **event):
        self.link.say(events=[pb.Event(id=self.call.id, **event)])

    def accept(self, *token_ids):
        model = self.call.route.worker.models[0]
        accepted = pb.Accepted(
            model="m",
            prompt_token_ids=[1, 2],
            model_fingerprint=model.model_fingerprint,
            numerics_id=model.numerics_id,
            parameters=pb.Parameters(max_tokens=20, seed=SEED),
        )
        self.tell(accepted=accepted)
        if token_ids:
            self.tell(delta=pb.Delta(token_ids=token_ids))

    def refuse(self, reason):
        self.tell(failed=failures.to_proto(reason.error("no")))


class FakeMesh:
    def __init__(self, *workers):
        self.now = 1000.0
        self.links = []
        self.frozen = set()
        self._directory = Directory()
        links = Links(self._open_link)
        self.dispatcher = Dispatcher(self._directory, links, REPLICA_WAIT, lambda: self.now)
        if workers:
            self.list(*workers)

    def list(self, *workers, source="registry", **snapshot):
        """A registry's snapshot. A name stands for a plain worker."""
        listed = [worker(w) if isinstance(w, str) else w for w in workers]
        self._directory.take_snapshot(source, WatchResponse(workers=listed, **snapshot))
        self.dispatcher.place_parked()

    def begin(self, model="m", **start):
        spec = pb.GenerationSpec(model=model, prompt="Hi")
        caller = Caller(self, pb.Start(spec=spec, window=16, **start))
        self.dispatcher.begin(caller.call)
        return caller

    def wait(self, seconds):
        """Every server sends heartbeats meanwhile, except those in `frozen`."""
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            for link in self.links.copy():
                if not (link.closed or link.endpoint in self.frozen):
                    link.say()
            self.dispatcher.tick()

    def _open_link(self, route):
        self.links.append(FakeLink(self, route))
        return self.links[-1]


def worker(name, fingerprint="weights", numerics="1"):
    model = Model(
        names=["m"],
        model_fingerprint=fingerprint,
        numerics_id=numerics,
        context_length=100,
        capabilities=[CAPABILITY_RESUME],
    )
    return Worker(id=name, address=f"{name}:1", state=WORKER_STATE_READY, models=[model])
