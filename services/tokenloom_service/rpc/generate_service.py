"""GenerateService over any backend: a worker's engine, or the gateway's view of the mesh."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager

import grpc

from tokenloom import TokenloomError
from tokenloom.internal.deltas import JoinedText
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.failures import Context
from tokenloom.internal.rpc.request_ids import REQUEST_ID_HEADER, Origin
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceServicer
from tokenloom_service.rpc.incoming import Refused
from tokenloom_service.rpc.session import Backend, Session

MAX_ANSWER_BYTES = 16 * 2**20  # in Complete, which must hold it all, and write it in one piece


class GenerateService(GenerateServiceServicer):
    def __init__(self, backend: Backend, paced: bool = False) -> None:
        """See Session for `paced`. A worker must not set it: many callers share one stream."""
        self._backend = backend
        self._paced = paced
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
        self, request_iterator: AsyncIterator[pb.GenerateRequest | Refused], context: Context
    ) -> None:
        async def read() -> None:
            async for request in request_iterator:
                if isinstance(request, Refused):
                    session.refuse(*request)
                else:
                    session.receive(request)
                await session.await_room()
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
                response = pb.StreamResponse(**{kind: getattr(event, kind)})
                if event.moves:
                    response.moves.extend(event.moves)
                if not await _write(context, response):
                    break

    async def Complete(self, request: pb.CompleteRequest, context: Context) -> pb.CompleteResponse:
        response, text, size = pb.CompleteResponse(), JoinedText(), 0
        async with aclosing(self._run_one(request.spec, context)) as events:
            async for event in events:
                if event.moves:
                    response.moves.extend(event.moves)
                if event.HasField("accepted"):
                    response.accepted.CopyFrom(event.accepted)
                elif event.HasField("finished"):
                    response.finished.CopyFrom(event.finished)
                elif event.HasField("delta"):
                    size += len(packed := event.delta.SerializeToString())
                    if size > MAX_ANSWER_BYTES:
                        await failures.abort(context, _answer_too_large())
                    response.answer.MergeFromString(packed)
                    text.add(event.delta)
        text.write_over(response.answer)
        return response

    async def _run_one(self, spec: pb.GenerationSpec, context: Context) -> AsyncGenerator[pb.Event]:
        """Accepted, Delta and Finished of one generation. A failure becomes the call's status."""
        origin = Origin.of(dict(context.invocation_metadata() or ()))
        await context.send_initial_metadata(((REQUEST_ID_HEADER, origin.request_id),))
        request = pb.GenerateRequest(
            start=pb.Start(request_id=origin.request_id, trace_context=origin.trace_context)
        )
        request.start.spec.CopyFrom(spec)  # a constructor would serialize it, and parse it again
        with self._session() as session:
            # At the call's deadline gRPC cancels this handler, and with it the generation.
            session.receive(request)
            session.half_close()
            async with aclosing(session.responses()) as responses:
                async for response in responses:
                    for event in response.events:
                        if event.HasField("failed"):
                            await failures.abort(context, failures.from_proto(event.failed))
                        yield event

    @contextmanager
    def _session(self) -> Iterator[Session]:
        session = Session(self._backend, self._paced)
        if self._leaving:
            session.go_away(self._leaving)
        self._sessions.add(session)
        try:
            yield session
        finally:
            self._sessions.remove(session)


def _answer_too_large() -> TokenloomError:
    problem = f"made the answer larger than the limit of {MAX_ANSWER_BYTES} bytes: call Stream"
    return failures.invalid("max_tokens", problem, Reason.REPLY_TOO_LARGE)


async def _write(context: Context, message: object) -> bool:
    """False if the caller has left."""
    try:
        await context.write(message)
    except grpc.aio.BaseError:
        return False
    return True
