"""The mesh as the current caller's key lets it be seen and used. Every route and RPC ends here."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from tokenloom import TokenloomError
from tokenloom.internal.mesh.mesh import CallHandle, Mesh
from tokenloom.internal.mesh.observer import CallObserver
from tokenloom.internal.reasons import Reason, Recovery, recovery
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import is_resumed
from tokenloom.internal.rpc.request_ids import usable_request_id
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from tokenloom.v1.model_pb2 import (
    CAPABILITY_RESUME,
    DetokenizeRequest,
    DetokenizeResponse,
    Model,
    TokenizeRequest,
    TokenizeResponse,
)
from tokenloom.v1.registry_pb2 import WatchResponse, Worker
from tokenloom_gateway.keys.callers import Caller
from tokenloom_gateway.keys.key import Key
from tokenloom_gateway.keys.keyring import Keyring
from tokenloom_gateway.keys.meter import Meter
from tokenloom_gateway.keys.models import AllowedModels
from tokenloom_gateway.keys.specs import apply_priority, apply_salt
from tokenloom_gateway.keys.usage import Usage
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_service.settings import parse_registries

_Counted = TypeVar("_Counted", EmbedResponse, ScoreResponse)

_NO_KEY = Key(caller="")
_LISTING_POLL_SECONDS = 0.1


class KeyedMesh(Mesh):
    # Set before the first generation. The observer must pass events on to the meter.
    new_observer: Callable[[pb.Start, Meter | None], CallObserver]

    def __init__(self, settings: GatewaySettings, keyring: Keyring) -> None:
        super().__init__(
            parse_registries(settings.registry), settings.security(), settings.replica_wait
        )
        self.observe = self._admit_generation
        # Ends the streams that come from the store, as `close` does those from workers.
        self.on_close: set[Callable[[TokenloomError], None]] = set()
        self._keyring = keyring
        self._mesh_token = (settings.mesh_token or "").strip()

    def start(self, start: pb.Start, emit: Callable[[pb.Event], object]) -> CallHandle:
        try:
            self._apply_key(start)
            return super().start(start, emit)
        except TokenloomError as error:  # reported like one that a worker refused
            start.request_id = usable_request_id(start.request_id)
            self.new_observer(start, None).ended(pb.Event(failed=failures.to_proto(error)))
            raise

    def admit_elsewhere(self, start: pb.Start, model: Model) -> Callable[[pb.Event], None] | None:
        """Applies the key to a generation of `model` that the store will run.

        For a key with a name, it returns a function that must be given the generation's events.
        """
        key = self._apply_key(start)
        # A model that has never been loaded lists no capabilities, and is taken to be our own.
        is_outside = model.capabilities and CAPABILITY_RESUME not in model.capabilities
        if is_outside and start.spec.priority == key.min_priority:
            start.spec.priority = 0  # as in Meter.placed
        if not key.name:
            return None
        with self._lock:
            observer = self._admit_generation(start)

        def charge(event: pb.Event) -> None:
            with self._lock:
                if (kind := event.WhichOneof("kind")) in ("finished", "failed"):
                    observer.ended(event)
                elif kind:
                    observer.took(event, kind)

        return charge

    async def await_listing(self, name: str) -> None:
        """For a reconnection, which waits for a worker of its model as a failover does."""
        deadline = time.monotonic() + self._replica_wait
        while not self.is_served(name):
            try:
                await asyncio.to_thread(self.describe, name)  # which also takes the empty name
                return
            except TokenloomError as error:
                if Recovery.AWAIT_LISTING not in recovery(error):
                    raise
                if time.monotonic() > deadline:
                    waited = f"no worker of the model appeared within {self._replica_wait:g} s"
                    raise Reason.WORKER_LOST.error(f"{waited}: {error}") from None
            await asyncio.sleep(_LISTING_POLL_SECONDS)

    async def await_alias(self, name: str) -> None:
        """A key with `models` can use a name that it does not list only while a worker has it."""
        if (listed := self._current_key().models) and name not in listed:
            await self.await_listing(name)

    def close(self, error: TokenloomError | None = None) -> None:
        super().close(error)
        for fail in list(self.on_close):
            fail(error or failures.cancelled())

    def tokenize(
        self, request: TokenizeRequest, timeout: float | None = None
    ) -> Future[TokenizeResponse]:
        with self._naming(request.model) as request.model:
            return super().tokenize(request, timeout)

    def detokenize(self, request: DetokenizeRequest) -> Future[DetokenizeResponse]:
        with self._naming(request.model) as request.model:
            return super().detokenize(request)

    def embed(self, request: EmbedRequest, timeout: float | None = None) -> Future[EmbedResponse]:
        with self._naming(request.model) as request.model:
            return self._metered(partial(super().embed, request, timeout))

    def score(self, request: ScoreRequest, timeout: float | None = None) -> Future[ScoreResponse]:
        with self._naming(request.model) as request.model:
            return self._metered(partial(super().score, request, timeout))

    def describe(self, name: str) -> Model:
        with self._naming(name) as name:
            model = super().describe(name)
        return allowed.shown(model) if model.parent and (allowed := self._allowed()) else model

    def models(self) -> list[Model]:
        models = super().models()
        return allowed.among(models) if (allowed := self._allowed()) else models

    def workers(self) -> list[Worker]:
        workers = super().workers()
        return allowed.workers(workers) if (allowed := self._allowed()) else workers

    def snapshot(self) -> WatchResponse:
        return self.visible(self.whole_snapshot())

    def whole_snapshot(self) -> WatchResponse:
        return super().snapshot()

    def visible(self, snapshot: WatchResponse) -> WatchResponse:
        """Leaves `snapshot` as it is, since watchers share it."""
        if not (allowed := self._allowed(self._current_key())):
            return snapshot
        shown = WatchResponse()
        shown.CopyFrom(snapshot)
        del shown.workers[:], shown.first_loads[:]
        shown.workers.extend(allowed.workers(snapshot.workers))
        shown.retired_names[:] = filter(allowed.lists, snapshot.retired_names)
        return shown

    def is_served(self, name: str) -> bool:
        return name in allowed if (allowed := self._allowed()) else super().is_served(name)

    def can_serve(self, name: str | None = None) -> bool:
        return (not name or self.is_served(name)) and super().can_serve(name)

    def _apply_key(self, start: pb.Start) -> Key:
        key = self._current_key()
        if allowed := self._allowed(key):
            start.spec.model = allowed.resolve(start.spec.model or start.resume.accepted.model)
        if key.name:
            apply_priority(start.spec, key)
        apply_salt(start.spec, key.name, self._mesh_token)
        return key

    def _current_key(self) -> Key:
        caller = Caller.current()
        # A thread that lost its request's context must not pass for a caller with no limits.
        assert caller or not self._keyring.demands_key
        return caller.refresh() if caller else _NO_KEY

    def _allowed(self, key: Key | None = None) -> AllowedModels | None:
        """None if every model is."""
        key = key or (caller.key if (caller := Caller.current()) else _NO_KEY)
        if key.models is None:
            return None
        with self._lock:
            return AllowedModels(key.models, self._directory)

    @contextmanager
    def _naming(self, model: str) -> Iterator[str]:
        """Gives the name to route by. Like the calls that use it, it waits for the directory."""
        key = self._current_key()
        if key.models and model not in key.models:
            self.await_settled()
        name = allowed.resolve(model) if (allowed := self._allowed(key)) else model
        try:
            yield name
        except TokenloomError as error:
            if error.reason == Reason.MODEL_NOT_FOUND and allowed:
                error.message = self._not_found(key, name)
            raise

    def _not_found(self, key: Key, name: str) -> str:
        """The message for an unknown model. Unlike the mesh's, it lists only the key's models."""
        allowed = self._allowed(key)
        assert allowed
        return failures.unknown_model(name, allowed.names()).message

    def _admit(self, resumed: bool = False) -> Usage | None:
        """With the lock held. None for a caller that has no name."""
        if (caller := Caller.current()) and (usage := caller.usage):
            caller.admit(resumed)
            return usage
        return None

    def _admit_generation(self, start: pb.Start) -> CallObserver:
        meter = None
        if (usage := self._admit(is_resumed(start))) and (caller := Caller.current()):
            meter = Meter(start, caller.key, usage, partial(self._not_found, caller.key))
        return self.new_observer(start, meter)

    def _metered(self, begin: Callable[[], Future[_Counted]]) -> Future[_Counted]:
        """Holds a unary call to the key's limits, and charges the key for its tokens."""
        with self._lock:
            if usage := self._admit():
                usage.in_flight += 1
        if not usage:
            return begin()
        try:
            call = begin()
        except BaseException:
            self._end_call(usage, None)
            raise
        call.add_done_callback(partial(self._end_call, usage))
        return call

    def _end_call(self, usage: Usage, call: Future[_Counted] | None) -> None:
        with self._lock:
            usage.in_flight -= 1
            usage.settle()
            if call and not (call.cancelled() or call.exception()):
                usage.prompt_tokens += call.result().prompt_tokens
                usage.settle()
