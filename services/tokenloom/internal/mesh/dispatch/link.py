"""One Generate stream, which all of a client's generations on one server share."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from queue import SimpleQueue
from weakref import WeakSet

import grpc

from tokenloom._errors import TokenloomError
from tokenloom.internal.mesh.dispatch.call import Call
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.routes import Route
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub


class Link(ABC):
    """What the dispatcher knows of a stream: its calls, and how lately the server has spoken."""

    channel: grpc.Channel  # which unary calls share

    def __init__(self, route: Route) -> None:
        self.endpoint = route.endpoint
        self.address = route.address
        self.calls: dict[int, Call] = {}
        # Each unary call on the channel, with what to do while the server is silent.
        self.unary_calls: dict[object, Callable[[], None]] = {}
        # Calls that left while the server was silent. They are blamed if the server then dies.
        self.suspects: WeakSet[Call] = WeakSet()
        self.heard = False
        self.silent_ticks = 0
        self.ticks_since_pause = math.inf
        self.going_away = False  # the server takes no new generation, and leaves after its last

    @property
    def idle(self) -> bool:
        return not (self.calls or self.unary_calls)

    @abstractmethod
    def send(self, request: pb.GenerateRequest) -> None:
        """Never waits."""

    @abstractmethod
    def close(self) -> None: ...


class GrpcLink(Link):
    """The callbacks run on the link's own thread. `on_lost` is the last."""

    def __init__(
        self,
        route: Route,
        channel: grpc.Channel,
        on_response: Callable[[Link, pb.GenerateResponse], None],
        on_lost: Callable[[Link, TokenloomError], None],
    ) -> None:
        super().__init__(route)
        self.channel = channel
        self._requests: SimpleQueue[pb.GenerateRequest | None] = SimpleQueue()
        self._stream = GenerateServiceStub(channel).Generate(iter(self._requests.get, None))
        threading.Thread(target=self._read, args=(on_response, on_lost), daemon=True).start()

    def send(self, request: pb.GenerateRequest) -> None:
        self._requests.put(request)

    def close(self) -> None:
        self._stream.cancel()

    def _read(
        self,
        on_response: Callable[[Link, pb.GenerateResponse], None],
        on_lost: Callable[[Link, TokenloomError], None],
    ) -> None:
        error = Reason.UNREACHABLE.error(f"{self.address} ended the stream")
        try:
            for response in self._stream:
                on_response(self, response)
        except grpc.RpcError as failure:
            error = failures.from_rpc(failure, self.address)
        finally:
            on_lost(self, error)
            self._requests.put(None)
            self.channel.close()
