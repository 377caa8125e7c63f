"""Every reason for a failure: its gRPC code, its HTTP status, and what the mesh does next.

Raise `Reason.NO_WORKERS.error(message)`, and test `error.reason == Reason.NO_WORKERS`. An error's
own `reason` stays a plain string, because a newer server may send a reason that is not listed here.
"""

from collections.abc import Mapping
from enum import Flag, StrEnum, auto
from typing import Self

from grpc import StatusCode as Code

from tokenloom._errors import TokenloomError


class Recovery(Flag):
    """What the mesh does with a generation that has met a failure."""

    FAIL = 0
    # If a worker sent the failure, try another replica.
    MOVE = auto()
    # If a gateway sent the failure, try another gateway. A gateway has tried its replicas already,
    # so only its own departure is worth that.
    LEAVE_GATEWAY = auto()
    # The replica is full and not lost, so a generation that has begun waits for room.
    AWAIT_ROOM = auto()
    # A client that has just started waits, because its list of workers may be incomplete.
    AWAIT_LISTING = auto()
    # Do not try this replica again, unless the generation has begun and has no other.
    AVOID_REPLICA = auto()
    # The generation may have caused the crash. After a few crashes it is given up.
    COUNT_CRASH = auto()
    # Another replica may be of a newer release, or run another engine. Any other error from a
    # replica is preferred to this error.
    SEEK_SUPPORT = auto()


_MOVE = Recovery.MOVE
_FULL = _MOVE | Recovery.AWAIT_ROOM
_LEAVING = _MOVE | Recovery.LEAVE_GATEWAY
_UNLISTED = _MOVE | Recovery.AWAIT_LISTING
_CRASHED = _MOVE | Recovery.COUNT_CRASH
_AVOID = _MOVE | Recovery.AVOID_REPLICA
_UNSUPPORTED = _MOVE | Recovery.SEEK_SUPPORT
_RETRY, _FINAL = True, False
_INVALID, _EXHAUSTED = Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED


class Reason(StrEnum):
    """A row is: name, gRPC code, HTTP status, and optionally retryable and recovery."""

    # The request
    INVALID_JSON = "invalid_json", _INVALID, 400
    INVALID_VALUE = "invalid_value", _INVALID, 400
    UNKNOWN_PARAMETER = "unknown_parameter", _INVALID, 400
    UNSUPPORTED_PARAMETER = "unsupported_parameter", _INVALID, 400, _FINAL, _UNSUPPORTED
    UNSUPPORTED_OPERATION = "unsupported_operation", _INVALID, 400, _FINAL, _UNSUPPORTED
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded", _INVALID, 400
    CHAT_TEMPLATE_REFUSED = "chat_template_refused", _INVALID, 400
    GRAMMAR_FAILED = "grammar_failed", _INVALID, 400
    REPLY_TOO_LARGE = "reply_too_large", _INVALID, 400
    # Not RESOURCE_EXHAUSTED, which gRPC itself would use: callers retry that code as "busy".
    REQUEST_TOO_LARGE = "request_too_large", _INVALID, 413
    HEADERS_TOO_LARGE = "headers_too_large", _INVALID, 431
    MODEL_NOT_FOUND = "model_not_found", Code.NOT_FOUND, 404, _FINAL, Recovery.AWAIT_LISTING
    ROUTE_NOT_FOUND = "route_not_found", Code.NOT_FOUND, 404
    METHOD_NOT_ALLOWED = "method_not_allowed", Code.NOT_FOUND, 405
    FINGERPRINT_MISMATCH = "fingerprint_mismatch", Code.FAILED_PRECONDITION, 500
    GENERATION_ENDED = "generation_ended", Code.FAILED_PRECONDITION, 500

    # An image
    INVALID_IMAGE = "invalid_image", _INVALID, 400
    IMAGE_TOO_LARGE = "image_too_large", _INVALID, 400
    IMAGE_HOST_NOT_ALLOWED = "image_host_not_allowed", _INVALID, 400
    IMAGE_FETCH_FAILED = "image_fetch_failed", _INVALID, 400

    # The caller
    INVALID_API_KEY = "invalid_api_key", Code.UNAUTHENTICATED, 401
    # Not 401: the token is between the gateway and the mesh, so an HTTP caller is not at fault.
    INVALID_MESH_TOKEN = "invalid_mesh_token", Code.UNAUTHENTICATED, 503
    ORIGIN_NOT_ALLOWED = "origin_not_allowed", Code.PERMISSION_DENIED, 403
    METRICS_NOT_ALLOWED = "metrics_not_allowed", Code.PERMISSION_DENIED, 403
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded", _EXHAUSTED, 429, _RETRY
    CONCURRENCY_LIMIT_EXCEEDED = "concurrency_limit_exceeded", _EXHAUSTED, 429, _RETRY
    CANCELLED = "cancelled", Code.CANCELLED, 500
    CLIENT_CLOSED = "client_closed", Code.CANCELLED, 500

    # Time
    REQUEST_TIMEOUT = "request_timeout", Code.DEADLINE_EXCEEDED, 408, _RETRY
    DEADLINE_EXCEEDED = "deadline_exceeded", Code.DEADLINE_EXCEEDED, 504
    READER_STALLED = "reader_stalled", Code.DEADLINE_EXCEEDED, 504

    # The mesh
    OVERLOADED = "overloaded", _EXHAUSTED, 429, _RETRY, _FULL
    NO_REGISTRY = "no_registry", Code.UNAVAILABLE, 503, _RETRY, _UNLISTED
    NO_WORKERS = "no_workers", Code.UNAVAILABLE, 503, _RETRY, _UNLISTED
    UNREACHABLE = "unreachable", Code.UNAVAILABLE, 503, _RETRY, _MOVE
    UNHEALTHY = "unhealthy", Code.UNAVAILABLE, 503, _RETRY, _MOVE
    WORKER_LOST = "worker_lost", Code.UNAVAILABLE, 503, _RETRY, _MOVE
    DRAINING = "draining", Code.UNAVAILABLE, 503, _RETRY, _LEAVING
    SHUT_DOWN = "shut_down", Code.UNAVAILABLE, 503, _RETRY, _LEAVING
    # Not retryable: the same load would fail again, and a background request should end with it.
    LOAD_FAILED = "load_failed", Code.UNAVAILABLE, 503

    # Resuming a stream
    INVALID_EVENT_ID = "invalid_event_id", _INVALID, 400
    REQUEST_CHANGED = "request_changed", _INVALID, 400
    CALLER_CHANGED = "caller_changed", Code.PERMISSION_DENIED, 403
    # Not 409, which OpenAI's and Anthropic's clients send again.
    NOT_REPRODUCIBLE = "not_reproducible", Code.FAILED_PRECONDITION, 410

    # The store
    NO_STORE = "no_store", Code.FAILED_PRECONDITION, 400
    NOT_STORED = "not_stored", Code.NOT_FOUND, 404
    PREVIOUS_RESPONSE_NOT_FOUND = "previous_response_not_found", _INVALID, 400  # as OpenAI has it
    STORE_UNAVAILABLE = "store_unavailable", Code.UNAVAILABLE, 503, _RETRY
    DATABASE_UNAVAILABLE = "database_unavailable", Code.UNAVAILABLE, 503, _RETRY
    STORAGE_FULL = "storage_full", _EXHAUSTED, 507

    # A worker's lease
    ADDRESS_CONFLICT = "address_conflict", Code.ALREADY_EXISTS, 500, _RETRY
    LEASE_EXPIRED = "lease_expired", Code.UNAVAILABLE, 503, _RETRY, _MOVE
    NOT_A_REGISTRY = "not_a_registry", Code.UNIMPLEMENTED, 500

    # The model and the engine
    OUT_OF_MEMORY = "out_of_memory", Code.INTERNAL, 500, _RETRY
    NON_FINITE_LOGITS = "non_finite_logits", Code.INTERNAL, 500
    MODEL_FAILED = "model_failed", Code.INTERNAL, 500
    ADAPTER_UNAVAILABLE = "adapter_unavailable", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    KILLS_WORKERS = "kills_workers", Code.INTERNAL, 500
    INTERNAL_ERROR = "internal_error", Code.INTERNAL, 500
    ENGINE_CRASHED = "engine_crashed", Code.UNAVAILABLE, 503, _RETRY, _CRASHED
    ENGINE_STALLED = "engine_stalled", Code.UNAVAILABLE, 503, _RETRY, _CRASHED

    # An upstream server
    UPSTREAM_REFUSED = "upstream_refused", _INVALID, 400
    UPSTREAM_FAILED = "upstream_failed", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    UPSTREAM_STALLED = "upstream_stalled", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    UPSTREAM_NOT_FOUND = "upstream_not_found", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    UPSTREAM_UNAUTHORIZED = "upstream_unauthorized", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    STREAM_BROKEN = "stream_broken", Code.UNAVAILABLE, 503, _RETRY

    code: Code
    http_status: int
    retryable: bool
    recovery: Recovery

    def __new__(
        cls,
        name: str,
        code: Code = Code.INTERNAL,
        http_status: int = 500,
        retryable: bool = _FINAL,
        recovery: Recovery = Recovery.FAIL,
    ) -> Self:
        reason = str.__new__(cls, name)
        reason._value_ = name
        reason.code, reason.http_status = code, http_status
        reason.retryable, reason.recovery = retryable, recovery
        return reason

    def error(
        self, message: str, field: str = "", *, metadata: Mapping[str, str] | None = None
    ) -> TokenloomError:
        return TokenloomError(
            self.code, self.value, message, field, self.retryable, metadata=metadata
        )


_BY_NAME = {reason.value: reason for reason in Reason}
# For a reason that this release does not know.
_HTTP_STATUS_BY_CODE = {
    Code.INVALID_ARGUMENT: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}


def http_status(error: TokenloomError) -> int:
    if reason := _BY_NAME.get(error.reason):
        return reason.http_status
    return _HTTP_STATUS_BY_CODE.get(error.code, 500)


def recovery(error: TokenloomError) -> Recovery:
    if reason := _BY_NAME.get(error.reason):
        return reason.recovery
    if error.code != Code.UNAVAILABLE:
        return Recovery.FAIL
    return _AVOID if error.reason.startswith("upstream_") else _MOVE
