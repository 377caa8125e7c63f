"""The thread-safe face of the client's core.

It runs on threads and plain gRPC, so one implementation serves Client, AsyncClient on any number
of event loops, and the gateway. One lock guards all of its state.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import grpc

from tokenloom._errors import TokenloomError
from tokenloom.internal import images
from tokenloom.internal.mesh.dispatch.call import Call
from tokenloom.internal.mesh.dispatch.dispatcher import Dispatcher
from tokenloom.internal.mesh.dispatch.link import GrpcLink, Link
from tokenloom.internal.mesh.dispatch.links import SILENCE_SECONDS, TICK_SECONDS, Links
from tokenloom.internal.mesh.dispatch.replicas import Replicas
from tokenloom.internal.mesh.loop_calls import LoopCalls
from tokenloom.internal.mesh.observer import CallObserver
from tokenloom.internal.mesh.unary import UnaryCall
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.directory import Directory, capability_count, is_leaving
from tokenloom.internal.routing.routes import Route
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import CALLER_METADATA, current_caller, reply_is_streamed
from tokenloom.internal.rpc.deadlines import checked_timeout
from tokenloom.internal.rpc.registries import RegistryCalls
from tokenloom.internal.rpc.request_ids import Origin, usable_request_id
from tokenloom.internal.rpc.security import Security
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from tokenloom.v1.embed_pb2_grpc import EmbedServiceStub
from tokenloom.v1.model_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    Model,
    TokenizeRequest,
    TokenizeResponse,
)
from tokenloom.v1.model_pb2_grpc import ModelServiceStub
from tokenloom.v1.registry_pb2 import STAND_IN_FAILED, WatchRequest, WatchResponse, Worker
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub

log = logging.getLogger("tokenloom")

Reply = TypeVar("Reply")


class Mesh:
    def __init__(self, registries: Sequence[str], security: Security, replica_wait: float) -> None:
        self.on_change: Callable[[], object] = lambda: None  # called with the lock held
        self.observe: Callable[[pb.Start], CallObserver | None] = lambda start: None
        self._lock = threading.Condition()
        self._closed = False
        self._replica_wait = replica_wait
        self._directory = Directory()
        self._security = security
        self._links = Links(self._open_link)
        self._replicas = Replicas(self._directory, self._links)
        self._dispatcher = Dispatcher(self._directory, self._links, replica_wait, time.monotonic)
        self._cancelled: SimpleQueue[Call] = SimpleQueue()
        self._loop_calls: WeakValueDictionary[object, LoopCalls] = WeakValueDictionary()
        self._registries = RegistryCalls(registries, security, self._watch, self._lose_registry)
        threading.Thread(target=self._keep_house, name="tokenloom-mesh", daemon=True).start()

    def start(self, start: pb.Start, emit: Callable[[pb.Event], object]) -> "CallHandle":
        """Begins a generation whose window is set. `emit` runs on any thread, and must not wait."""
        spec_bytes = images.check_sizes(start.spec)
        failures.check_size(start.ByteSize() - spec_bytes)
        start.request_id = usable_request_id(start.request_id)  # or each worker would make one up
        start.caller = current_caller.get()
        start.streamed |= reply_is_streamed.get()
        call = Call(start, emit, time.monotonic())
        with self._lock:
            self._check_open()
            call.observer = self.observe(start)
            self._dispatcher.begin(call)
        return CallHandle(self, call)

    def calls_into(self, loop: asyncio.AbstractEventLoop) -> LoopCalls:
        """Shared by the generations that are read on that loop."""
        return self._loop_calls.setdefault(loop, LoopCalls(loop))

    def snapshot(self) -> WatchResponse:
        """The workers that are reached directly, as they stand. Never waits."""
        with self._lock:
            workers = [r.worker for r in self._directory.routes if not r.gateway]
            warming, retired = not self._directory.settled, self._directory.retired
            return WatchResponse(workers=workers, warming=warming, retired_names=retired)

    def can_serve(self, name: str | None = None) -> bool:
        """That model, or any."""
        with self._lock:
            usable = filter(self._replicas.usable, self._directory.routes)
            able = (route for route in usable if route.worker.stand_in != STAND_IN_FAILED)
            return any(route.models_named(name or "") for route in able)

    def staying(self) -> set[str]:
        """The addresses of the listed workers that are not leaving."""
        with self._lock:
            return {r.worker.address for r in self._directory.routes if not is_leaving(r.worker)}

    def is_served(self, name: str) -> bool:
        """Never waits."""
        with self._lock:
            return any(name in route.names for route in self._directory.routes)

    def await_settled(self) -> None:
        """Waits until the list of workers is complete."""
        with self._lock:
            self._await_directory(lambda: False)

    def workers(self) -> list[Worker]:
        """Gives copies, as `models` and `describe` do, since routing still reads the originals."""
        with self._lock:
            self._await_directory(lambda: self._directory.has_models)
            return deepcopy(list({r.worker.id: r.worker for r in self._directory.routes}.values()))

    def models(self) -> list[Model]:
        with self._lock:
            self._await_directory(lambda: self._directory.has_models)
            return self._directory.models()

    def describe(self, name: str) -> Model:
        with self._lock:
            self._await_directory(lambda: self._knows(name))
            return deepcopy(max(self._directory.replicas(name).values(), key=capability_count))

    def tokenize(
        self, request: TokenizeRequest, timeout: float | None = None
    ) -> Future[TokenizeResponse]:
        if (
            images.count_images(request.chat)
            and (model := self.describe(request.model)).capabilities
        ):
            images.check_chat(request.chat, model)  # an older worker could not name the cause
        return self._call(request, lambda channel: ModelServiceStub(channel).Tokenize, timeout)

    def detokenize(self, request: DetokenizeRequest) -> Future[DetokenizeResponse]:
        return self._call(request, lambda channel: ModelServiceStub(channel).Detokenize)

    def embed(self, request: EmbedRequest, timeout: float | None = None) -> Future[EmbedResponse]:
        return self._call(request, lambda channel: EmbedServiceStub(channel).Embed, timeout)

    def score(self, request: ScoreRequest, timeout: float | None = None) -> Future[ScoreResponse]:
        return self._call(request, lambda channel: EmbedServiceStub(channel).Score, timeout)

    async def awaiting(self, method: Callable[..., Future[Reply]], *arguments: object) -> Reply:
        """Awaits a unary call such as `embed`, which blocks until the directory settles."""
        settled = self._directory.settled
        call = method(*arguments) if settled else await asyncio.to_thread(method, *arguments)
        return await asyncio.wrap_future(call)

    def close(self, error: TokenloomError | None = None) -> None:
        """Fails live generations with `error`, or as cancelled."""
        self._registries.close()
        with self._lock:
            self._closed = True
            self._dispatcher.fail_all(error or failures.cancelled())
            self._links.close()

    def _call(
        self, request: Any, method_on: Callable[[grpc.Channel], Any], timeout: float | None = None
    ) -> Future[Any]:
        """A unary call shares a link's channel, so missed heartbeats move the call on too."""
        origin, caller = Origin.current(), current_caller.get().encode()
        metadata = (*(origin.metadata if origin else ()), (CALLER_METADATA, caller))
        deadline = None if timeout is None else time.monotonic() + checked_timeout(timeout)

        tried: set[str] = set()

        def untried() -> list[Route]:
            with suppress(TokenloomError):  # the model has gone
                return [
                    r for r in self._directory.replicas(request.model) if r.endpoint not in tried
                ]
            return []

        def begin(left: float | None) -> tuple[Any, Route] | None:
            with self._lock:
                if self._closed or not (routes := self._replicas.available(untried())):
                    return None
                link = self._links.to(route := min(routes, key=lambda route: route.load))
                tried.add(route.endpoint)
                attempt = method_on(link.channel).future(request, timeout=left, metadata=metadata)
                self._follow_unary(attempt, link, route, untried)
                return attempt, route

        images.check_sizes(request)
        with self._lock:
            self._await_directory(lambda: self._knows(request.model), deadline)
            replicas = list(self._directory.replicas(request.model))
            return UnaryCall(begin, self._replicas.why_unusable(replicas), deadline)

    def _follow_unary(
        self, attempt: Any, link: Link, route: Route, untried: Callable[[], list[Route]]
    ) -> None:
        def move() -> None:
            waited = link.silent_ticks * TICK_SECONDS - SILENCE_SECONDS
            if waited > self._replica_wait or any(map(self._replicas.usable, untried())):
                attempt.cancel()

        def end(_: object) -> None:
            with self._lock:
                route.own_calls -= 1
                del link.unary_calls[attempt]

        route.own_calls += 1
        link.unary_calls[attempt] = move
        attempt.add_done_callback(end)

    def _check_open(self) -> None:
        if self._closed:
            raise Reason.CLIENT_CLOSED.error("the client is closed")

    def _knows(self, name: str) -> bool:
        return self.is_served(name) if name else self._directory.has_models

    def _await_directory(self, enough: Callable[[], bool], deadline: float | None = None) -> None:
        self._check_open()
        while self._dispatcher.settling and not enough():
            if deadline is not None and time.monotonic() > deadline:
                raise failures.timed_out("the call")
            self._lock.wait(TICK_SECONDS)
        if not self._directory.heard:
            raise self._directory.unreachable()

    def _watch(self, address: str, registry: RegistryServiceStub) -> None:
        for snapshot in registry.Watch(WatchRequest()):
            with self._lock:
                self._directory.take_snapshot(address, snapshot)
                self._dispatcher.place_parked()
                self._lock.notify_all()
                self.on_change()

    def _lose_registry(self, address: str, error: TokenloomError) -> None:
        with self._lock:
            if self._directory.lose(address, error):
                self.on_change()

    def _open_link(self, route: Route) -> Link:
        channel = self._security.open_channel(route.address)
        return GrpcLink(route, channel, self._take_response, self._lose_link)

    def _take_response(self, link: Link, response: pb.GenerateResponse) -> None:
        with self._lock:
            if self._links.is_open(link):
                self._dispatcher.take_response(link, response)

    def _lose_link(self, link: Link, error: TokenloomError) -> None:
        with self._lock:
            if self._links.is_open(link):
                self._dispatcher.lose(link, error)

    def _keep_house(self) -> None:
        while not self._closed:
            self._take_cancellations(until=time.monotonic() + TICK_SECONDS)
            with self._lock:
                try:
                    if not self._closed:
                        self._dispatcher.tick()
                        if self._directory.keep_pausing(self._links.pausing()):
                            self.on_change()
                except Exception:  # without this thread, every stream could hang
                    log.exception("housekeeping failed")

    def _take_cancellations(self, until: float) -> None:
        with suppress(Empty):
            while (remaining := until - time.monotonic()) > 0:
                call = self._cancelled.get(timeout=remaining)
                with self._lock:
                    self._dispatcher.fail(call, failures.cancelled())


@dataclass(frozen=True)
class CallHandle:
    _mesh: Mesh
    _call: Call

    def grant(self, tokens: int) -> None:
        with self._mesh._lock:
            self._mesh._dispatcher.grant(self._call, tokens)

    def update(self, update: pb.Update) -> None:
        with self._mesh._lock:
            self._mesh._dispatcher.update(self._call, update)

    def finish_here(self) -> None:
        """Never needed: the mesh answers a Handoff itself."""

    def cancel(self) -> None:
        # Takes no lock, because the garbage collector calls it, on any thread and at any point.
        self._mesh._cancelled.put(self._call)
