"""Checks a message's size before it is parsed. Two bytes of it can become a hundred in memory."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.transport import (
    MAX_LISTED_TOKENS,
    MAX_PROMPT_IDS,
    MAX_REQUEST_BYTES,
    MAX_STOPS,
)
from tokenloom.v1.generate_pb2 import GenerateRequest, GenerationSpec
from tokenloom.v1.store_pb2 import PutResponseRequest
from tokenloom.v1.worker_pb2 import StandByRequest
from tokenloom_service.rpc.census import MAX_ENTRIES, Census, integer_field

# A Start may hold a spec and a Resume, each as large as a request.
_MAX_BYTES = 2 * MAX_REQUEST_BYTES + 1024
_LARGER_KINDS = (StandByRequest, PutResponseRequest)  # a KV block; a body with its images
_HEALTH_CALLS = 4096  # of each method. A watch stays open


def check_lists(spec: GenerationSpec) -> None:
    """Refuses lists so long that copying the spec on its way to a worker would hold the GIL."""
    if (count := len(spec.prompt_token_ids.ids)) > MAX_PROMPT_IDS:
        raise failures.invalid("prompt", f"may have {MAX_PROMPT_IDS} token ids, not {count}")
    if (count := len(spec.parameters.stop)) > MAX_LISTED_TOKENS:
        raise failures.invalid("stop", f"may have {MAX_STOPS} entries, not {count}")


class Refused(NamedTuple):
    """Stands for a GenerateRequest that was not parsed, since only its generation must fail."""

    id: int
    error: TokenloomError


class SizeCheck(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._checked: dict[str, Any] = {}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if (method := handler_call_details.method) not in self._checked:
            if (handler := await continuation(handler_call_details)) is None:
                return None
            self._checked[method] = _with_check(handler)
        return self._checked[method]


def _with_check(handler: Any) -> Any:
    kind = handler.request_deserializer.__self__  # it is the class's FromString
    if kind is GenerateRequest:
        return handler._replace(request_deserializer=_parse_command)
    if kind is HealthCheckRequest:
        return _reading_one_at_a_time(handler)
    shape = "unary_stream" if handler.response_streaming else "unary_unary"
    if not inspect.iscoroutinefunction(behavior := getattr(handler, shape)):
        return handler._replace(request_deserializer=partial(_parse, kind))

    async def parse_and_answer(raw: bytes, context: failures.Context) -> Any:
        request = _parse_or_refuse(kind, raw)  # a deserializer's error would say UNKNOWN
        del raw
        return await _answer(behavior, request, context)

    return handler._replace(request_deserializer=None, **{shape: parse_and_answer})


def _reading_one_at_a_time(handler: Any) -> Any:
    """Health needs no key, and gRPC would buffer any number of huge requests for it at once.

    Meanwhile other checks are answered unread, for the whole server. All services share a status.
    """
    turn, behavior = asyncio.Lock(), handler.unary_unary or handler.unary_stream
    places = asyncio.Semaphore(_HEALTH_CALLS)

    async def read(context: failures.Context) -> Any:
        if turn.locked():
            return HealthCheckRequest()
        async with turn:
            return _parse_or_refuse(HealthCheckRequest, await context.read() or b"")

    async def answer(requests: object, context: failures.Context) -> Any:
        if places.locked():
            message = f"the server is overloaded: it has {_HEALTH_CALLS} health calls open"
            await failures.abort(context, Reason.OVERLOADED.error(message))
        async with places:
            return await _answer(behavior, await read(context), context)

    if handler.response_streaming:
        return grpc.stream_stream_rpc_method_handler(answer, None, handler.response_serializer)
    return grpc.stream_unary_rpc_method_handler(answer, None, handler.response_serializer)


async def _answer(behavior: Any, request: Any, context: failures.Context) -> Any:
    if isinstance(request, TokenloomError):
        await failures.abort(context, request)
    return await behavior(request, context)


def _parse_command(raw: bytes) -> Any:
    if isinstance(request := _parse_or_refuse(GenerateRequest, raw), TokenloomError):
        return Refused(integer_field(raw, GenerateRequest.ID_FIELD_NUMBER), request)
    return request


def _parse_or_refuse(kind: Any, raw: bytes) -> Any:
    try:
        return _parse(kind, raw)
    except TokenloomError as error:
        return error.with_traceback(None)  # which would keep `raw` alive


def _parse(kind: Any, raw: bytes) -> Any:
    if len(raw) > 2 * MAX_ENTRIES:  # an entry takes two bytes at least
        (census := Census(raw)).count(kind.DESCRIPTOR)
        if len(raw) - census.image_bytes > _MAX_BYTES and kind not in _LARGER_KINDS:
            failures.check_size(len(raw))
    return kind.FromString(raw)
