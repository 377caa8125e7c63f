"""Common errors, and how an error crosses gRPC."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import grpc

from tokenloom._errors import TokenloomError
from tokenloom.internal.reasons import Reason, Recovery, recovery
from tokenloom.internal.rpc.transport import MAX_REQUEST_BYTES
from tokenloom.v1 import generate_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]

# In a message, the names of models follow this. A gateway replaces them for a key with `models`.
MODELS_SERVED = "; these are: "
_MAX_NAMED = 20  # a worker may have a thousand adapters

_TRAILER = "tokenloom-failed-bin"
_STATUS_BY_NUMBER = {status.value[0]: status for status in grpc.StatusCode}
# gRPC drops a call whose trailers pass 8 KiB, and a message goes there twice, once escaped.
_MAX_MESSAGE_BYTES = 1200
# What gRPC's words for a failed connection mean. The first that matches counts.
_CAUSES = (
    ("connection refused", "nothing is listening there (connection refused)"),
    ("unreachable|no route to host", "there is no network route to it"),
    ("dns|resolv", "its name does not resolve"),
    (
        "certificate_verify_failed|not in peer cert",
        "its TLS certificate is not trusted for that name",
    ),
    ("wrong_version_number", "it does not speak TLS"),
    ("http/?1", "it speaks HTTP/1, and not gRPC"),
    (
        "^failed to connect.*socket closed",
        "it hung up at once, as a server does if it wants TLS, or the caller's certificate",
    ),
    ("ping time|keepalive|timed out|timeout", "it has stopped answering"),
    ("channel closed|locally cancelled", "it did not answer, so the connection was given up"),
    (
        "socket closed|reset by peer|broken pipe|end of tcp|goaway|stream removed|cancelling all",
        "its connection closed, so the process has probably ended",
    ),
)


def invalid(field: str, problem: str, reason: str = Reason.INVALID_VALUE) -> TokenloomError:
    """An error whose message reads "<field> <problem>"."""
    return TokenloomError(
        grpc.StatusCode.INVALID_ARGUMENT, str(reason), f"{field} {problem}", field
    )


def is_unenforceable(error: TokenloomError) -> bool:
    """Whether a grammar did not compile. Every release says so in these words."""
    return error.message.startswith(f"{error.field} cannot be enforced")


def overloaded(limit: str) -> TokenloomError:
    return Reason.OVERLOADED.error(f"the model is overloaded: {limit}")


def broke_off(cause: TokenloomError) -> TokenloomError:
    """For an answer that has begun, and that no replica can continue."""
    if Recovery.SEEK_SUPPORT in recovery(cause):
        return cause
    message = (
        f"the answer broke off and cannot be resumed: {cause}. Without --tokenizer, a worker "
        "resumes only plain text from llama.cpp, vLLM or SGLang: no tools, no format, and no "
        "reasoning under way"
    )
    return Reason.STREAM_BROKEN.error(message)


def cancelled() -> TokenloomError:
    return Reason.CANCELLED.error("the generation was cancelled")


def timed_out(what: str = "the generation") -> TokenloomError:
    return Reason.DEADLINE_EXCEEDED.error(f"{what} did not finish within its timeout")


def internal(error: Exception) -> TokenloomError:
    # The exception's text stays in the server's log.
    message = f"a bug in tokenloom raised {type(error).__name__}; the server's log has the trace"
    return Reason.INTERNAL_ERROR.error(message)


def check_size(size_bytes: int, limit_bytes: int = MAX_REQUEST_BYTES) -> None:
    if size_bytes > limit_bytes:
        message = f"the request is larger than the limit of {limit_bytes} bytes"
        raise Reason.REQUEST_TOO_LARGE.error(message)


def unknown_model(name: str, served: list[str]) -> TokenloomError:
    message = f"model {quoted(name)} is not served{models_served(served)}"
    return Reason.MODEL_NOT_FOUND.error(message, "model")


def models_served(names: list[str]) -> str:
    more = f" and {rest} more" if (rest := len(names[_MAX_NAMED:])) else ""
    return f"{MODELS_SERVED}{', '.join(names[:_MAX_NAMED])}{more}" if names else ""


def quoted(text: str) -> str:
    """A caller's text, made short and safe for a message or a log line."""
    return repr(text[:100]) + ("..." if len(text) > 100 else "")


def to_proto(error: TokenloomError) -> pb.Failed:
    message = error.message.encode(errors="backslashreplace")[:_MAX_MESSAGE_BYTES]
    return pb.Failed(
        code=pb.Code.ValueType(error.code.value[0]),
        reason=error.reason,
        message=message.decode(errors="ignore"),
        field=error.field,
        retryable=error.retryable,
        metadata=error.metadata,
    )


def from_proto(failed: pb.Failed) -> TokenloomError:
    code = _STATUS_BY_NUMBER.get(failed.code, grpc.StatusCode.UNKNOWN)
    return TokenloomError(
        code,
        failed.reason,
        failed.message,
        failed.field,
        failed.retryable,
        metadata=failed.metadata,
    )


def from_rpc(error: grpc.RpcError, target: str) -> TokenloomError:
    """The error that the server sent or, if it sent none, one that names target and cause."""
    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == _TRAILER:
            return from_proto(pb.Failed.FromString(value))
    details = error.details() or ""
    causes = (cause for pattern, cause in _CAUSES if re.search(pattern, details, re.IGNORECASE))
    cause = next(causes, None)
    # A known cause is a lost connection, even where gRPC reports it as CANCELLED.
    status = grpc.StatusCode.UNAVAILABLE if cause else error.code()
    return Reason.UNREACHABLE.error(f"{target}: {status.name}: {cause or details}")


async def abort(context: Context, error: TokenloomError) -> NoReturn:
    failed = to_proto(error)
    trailers: dict[str, str | bytes] = {**error.metadata, _TRAILER: failed.SerializeToString()}
    await context.abort(error.code, failed.message, tuple(trailers.items()))


@asynccontextmanager
async def reports_failures(context: Context) -> AsyncIterator[None]:
    """Turns a TokenloomError into the call's status."""
    try:
        yield
    except TokenloomError as error:
        await abort(context, error)
