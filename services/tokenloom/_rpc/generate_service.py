"""GenerateService over any backend: a worker's engine, or the gateway's view of the mesh."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager

import grpc

from tokenloom._deltas import JoinedDeltas
from tokenloom._errors import TokenloomError
from tokenloom._rpc import failures
from tokenloom._rpc.failures import Context
from tokenloom._rpc.request_ids import REQUEST_ID_HEADER, Origin
from tokenloom._rpc.session import Backend, Session
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceServicer


class GenerateService(GenerateServiceServicer):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sessions: set[Session] = set()
        self._leaving = ""

    @property
    def idle(self) -> bool:
        """Whether every generation has ended, and its events are written."""
        return all(session.idle for session in self._sessions)

    def go_away(self, reason: str) -> None:
        self._leaving = reason
        for session in self._sessions:
            session.go_away(reason)

    def fail_all(self, error: TokenloomError) -> None:
        for session in self._sessions:
            session.fail_all(error)

    # The streaming methods write rather than yield: gRPC abandons a generator when its caller
    # leaves, and the generations must be cancelled then, not when it is collected.

    async def Generate(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.GenerateRequest], context: Context
    ) -> None:
        async def read() -> None:
            async for request in request_iterator:
                session.receive(request)
            session.half_close()

        with self._session() as session:
            async with asyncio.TaskGroup() as tasks, aclosing(session.responses()) as responses:
                reader = tasks.create_task(read())
                async for response in responses:
                    if not await _write(context, response):
                        break
                reader.cancel()

    async def Stream(  # type: ignore[override]
        self, request: pb.StreamRequest, context: Context
    ) -> None:
        async with aclosing(self._run_one(request.spec, context)) as events:
            async for event in events:
                kind = event.WhichOneof("kind")
                assert kind
                if not await _write(context, pb.StreamResponse(**{kind: getattr(event, kind)})):
                    break

    async def Complete(self, request: pb.CompleteRequest, context: Context) -> pb.CompleteResponse:
        response, answer = pb.CompleteResponse(), JoinedDeltas()
        async with aclosing(self._run_one(request.spec, context)) as events:
            async for event in events:
                if event.HasField("accepted"):
                    response.accepted.CopyFrom(event.accepted)
                elif event.HasField("finished"):
                    response.finished.CopyFrom(event.finished)
                answer.add(event.delta)
        response.answer.CopyFrom(answer.whole())
        return response

    async def _run_one(self, spec: pb.GenerationSpec, context: Context) -> AsyncGenerator[pb.Event]:
        """Accepted, Delta and Finished of one generation. A failure becomes the call's status."""
        origin = Origin.of(dict(context.invocation_metadata() or ()))
        await context.send_initial_metadata(((REQUEST_ID_HEADER, origin.request_id),))
        start = pb.Start(
            spec=spec, request_id=origin.request_id, trace_context=origin.trace_context
        )
        with self._session() as session:
            # At the call's deadline gRPC cancels this handler, and with it the generation.
            session.receive(pb.GenerateRequest(start=start))
            session.half_close()
            async with aclosing(session.responses()) as responses:
                async for response in responses:
                    for event in response.events:
                        if event.HasField("failed"):
                            await failures.abort(context, failures.from_proto(event.failed))
                        yield event

    @contextmanager
    def _session(self) -> Iterator[Session]:
        session = Session(self._backend)
        if self._leaving:
            session.go_away(self._leaving)
        self._sessions.add(session)
        try:
            yield session
        finally:
            self._sessions.remove(session)


async def _write(context: Context, message: object) -> bool:
    """False if the caller has left."""
    try:
        await context.write(message)
    except grpc.aio.BaseError:
        return False
    return True
