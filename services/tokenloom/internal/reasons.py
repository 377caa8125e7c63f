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
    """A row is: name, gRPC code, HTTP status, and optionally retryable and recovery.

    The docstring below a row tells a user what the reason means. `make reference` publishes it, and
    takes each comment that follows a blank line for a heading.
    """

    # The request
    INVALID_JSON = "invalid_json", _INVALID, 400
    """The body is not JSON, or has a `Content-Encoding` other than `gzip` or `deflate`."""
    INVALID_VALUE = "invalid_value", _INVALID, 400
    """A field is missing, has the wrong type or is out of range. The error names the field."""
    UNKNOWN_PARAMETER = "unknown_parameter", _INVALID, 400
    """A required field seems to be misspelt. The message gives the right spelling."""
    UNSUPPORTED_PARAMETER = "unsupported_parameter", _INVALID, 400, _FINAL, _UNSUPPORTED
    """A field requires something that this route, model or engine cannot do."""
    UNSUPPORTED_OPERATION = "unsupported_operation", _INVALID, 400, _FINAL, _UNSUPPORTED
    """The model cannot do this at all. For example, an embedding model cannot chat."""
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded", _INVALID, 400
    """The prompt does not fit the model's context."""
    CHAT_TEMPLATE_REFUSED = "chat_template_refused", _INVALID, 400
    """The model's chat template rejected the messages."""
    GRAMMAR_FAILED = "grammar_failed", _INVALID, 400
    """The schema or grammar could not be followed to its end."""
    REPLY_TOO_LARGE = "reply_too_large", _INVALID, 400
    """The reply would pass a limit on its size. Stream it, or ask for less."""
    # Not RESOURCE_EXHAUSTED, which gRPC itself would use: callers retry that code as "busy".
    REQUEST_TOO_LARGE = "request_too_large", _INVALID, 413
    """The request is past a limit on its size. The message names the limit."""
    HEADERS_TOO_LARGE = "headers_too_large", _INVALID, 431
    """The URL or the headers are too long, or there are too many headers."""
    MODEL_NOT_FOUND = "model_not_found", Code.NOT_FOUND, 404, _FINAL, Recovery.AWAIT_LISTING
    """No worker serves this name, or the API key may not use the model."""
    ROUTE_NOT_FOUND = "route_not_found", Code.NOT_FOUND, 404
    """The gateway has no such path. Check the client's base URL."""
    METHOD_NOT_ALLOWED = "method_not_allowed", Code.NOT_FOUND, 405
    """The path exists, but takes another HTTP method."""
    FINGERPRINT_MISMATCH = "fingerprint_mismatch", Code.FAILED_PRECONDITION, 500
    """A gRPC caller tried to resume on other weights, or another tokenizer or template."""
    GENERATION_ENDED = "generation_ended", Code.FAILED_PRECONDITION, 500
    """An update from the Python client came after its generation had ended."""

    # An image
    INVALID_IMAGE = "invalid_image", _INVALID, 400
    """An image is damaged, or is not in a supported format."""
    IMAGE_TOO_LARGE = "image_too_large", _INVALID, 400
    """An image is past a limit on its size. The message names the limit."""
    IMAGE_HOST_NOT_ALLOWED = "image_host_not_allowed", _INVALID, 400
    """The gateway is not allowed to fetch images from this URL's host."""
    IMAGE_FETCH_FAILED = "image_fetch_failed", _INVALID, 400
    """The gateway could not download an image. The message gives the cause."""

    # The caller
    INVALID_API_KEY = "invalid_api_key", Code.UNAUTHENTICATED, 401
    """The API key is missing or unknown."""
    # Not 401: the token is between the gateway and the mesh, so an HTTP caller is not at fault.
    INVALID_MESH_TOKEN = "invalid_mesh_token", Code.UNAUTHENTICATED, 503
    """A registry or a worker refused the mesh token. Give every service the same token."""
    ORIGIN_NOT_ALLOWED = "origin_not_allowed", Code.PERMISSION_DENIED, 403
    """The request came from a web page whose origin is not in `--cors-origins`."""
    METRICS_NOT_ALLOWED = "metrics_not_allowed", Code.PERMISSION_DENIED, 403
    """A key that is limited to some models cannot read the metrics, which name every model."""
    RATE_LIMIT_EXCEEDED = "rate_limit_exceeded", _EXHAUSTED, 429, _RETRY
    """The API key has used up its `tokens_per_minute`."""
    CONCURRENCY_LIMIT_EXCEEDED = "concurrency_limit_exceeded", _EXHAUSTED, 429, _RETRY
    """The API key has reached its `max_concurrent`."""
    CANCELLED = "cancelled", Code.CANCELLED, 500
    """The caller cancelled the generation, or resumed it on another connection."""
    CLIENT_CLOSED = "client_closed", Code.CANCELLED, 500
    """The Python client has been closed."""

    # Time
    REQUEST_TIMEOUT = "request_timeout", Code.DEADLINE_EXCEEDED, 408, _RETRY
    """The request's headers or body arrived too slowly."""
    DEADLINE_EXCEEDED = "deadline_exceeded", Code.DEADLINE_EXCEEDED, 504
    """The request's own `timeout`, or its gRPC deadline, has passed."""
    READER_STALLED = "reader_stalled", Code.DEADLINE_EXCEEDED, 504
    """The caller read nothing of its stream for `--reader-timeout` seconds."""

    # The mesh
    OVERLOADED = "overloaded", _EXHAUSTED, 429, _RETRY, _FULL
    """There is no room for the request now: a queue is full, or memory is short."""
    NO_REGISTRY = "no_registry", Code.UNAVAILABLE, 503, _RETRY, _UNLISTED
    """No registry or gateway can be reached."""
    NO_WORKERS = "no_workers", Code.UNAVAILABLE, 503, _RETRY, _UNLISTED
    """No worker is ready to serve the model. Its workers may be starting or restarting."""
    UNREACHABLE = "unreachable", Code.UNAVAILABLE, 503, _RETRY, _MOVE
    """A worker or another service does not answer at its address."""
    UNHEALTHY = "unhealthy", Code.UNAVAILABLE, 503, _RETRY, _MOVE
    """The worker's engine is stuck, or its upstream server is down."""
    WORKER_LOST = "worker_lost", Code.UNAVAILABLE, 503, _RETRY, _MOVE
    """The stream lost its worker, and no replica took over within `--replica-wait` seconds."""
    DRAINING = "draining", Code.UNAVAILABLE, 503, _RETRY, _LEAVING
    """The worker or the gateway is leaving, and takes nothing new."""
    SHUT_DOWN = "shut_down", Code.UNAVAILABLE, 503, _RETRY, _LEAVING
    """The worker or the gateway exited before the answer was finished."""
    # Not retryable: the same load would fail again, and a background request should end with it.
    LOAD_FAILED = "load_failed", Code.UNAVAILABLE, 503
    """`tokenloom serve` could not load the model. The message gives the cause."""

    # Resuming a stream
    INVALID_EVENT_ID = "invalid_event_id", _INVALID, 400
    """`Last-Event-ID` is not the id of an event from this mesh."""
    REQUEST_CHANGED = "request_changed", _INVALID, 400
    """The request differs from the one that began the stream. Send that one unchanged."""
    CALLER_CHANGED = "caller_changed", Code.PERMISSION_DENIED, 403
    """Another API key began the stream."""
    # Not 409, which OpenAI's and Anthropic's clients send again.
    NOT_REPRODUCIBLE = "not_reproducible", Code.FAILED_PRECONDITION, 410
    """The model no longer gives the text that was delivered. Start again, without the id."""

    # The store
    NO_STORE = "no_store", Code.FAILED_PRECONDITION, 400
    """The request needs a store, and this server stores nothing."""
    NOT_STORED = "not_stored", Code.NOT_FOUND, 404
    """No response, file or batch with this id is stored for this caller."""
    PREVIOUS_RESPONSE_NOT_FOUND = "previous_response_not_found", _INVALID, 400  # as OpenAI has it
    """`previous_response_id` names no response that is stored for this caller."""
    STORE_UNAVAILABLE = "store_unavailable", Code.UNAVAILABLE, 503, _RETRY
    """The gateway cannot reach a store."""
    DATABASE_UNAVAILABLE = "database_unavailable", Code.UNAVAILABLE, 503, _RETRY
    """The store cannot use its database."""
    STORAGE_FULL = "storage_full", _EXHAUSTED, 507
    """The store's disk is full or faulty."""

    # A worker's lease
    ADDRESS_CONFLICT = "address_conflict", Code.ALREADY_EXISTS, 500, _RETRY
    """Two workers claim one address. Give each its own with `--advertise`."""
    LEASE_EXPIRED = "lease_expired", Code.UNAVAILABLE, 503, _RETRY, _MOVE
    """The worker did not report to the registry in time."""
    NOT_A_REGISTRY = "not_a_registry", Code.UNIMPLEMENTED, 500
    """A call that only a registry takes was sent to a gateway. Check `--registry`."""

    # The model and the engine
    OUT_OF_MEMORY = "out_of_memory", Code.INTERNAL, 500, _RETRY
    """The worker ran out of memory."""
    NON_FINITE_LOGITS = "non_finite_logits", Code.INTERNAL, 500
    """The model gave NaN or infinity for this input. Run `tokenloom doctor MODEL`."""
    MODEL_FAILED = "model_failed", Code.INTERNAL, 500
    """The model's own code failed on this input. The worker's log has the trace."""
    ADAPTER_UNAVAILABLE = "adapter_unavailable", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    """The worker could not load the adapter. The message gives the cause."""
    KILLS_WORKERS = "kills_workers", Code.INTERNAL, 500
    """Three workers in a row died under this request, so the request may be the cause."""
    INTERNAL_ERROR = "internal_error", Code.INTERNAL, 500
    """A bug in tokenloom. Report it, with the trace from the log."""
    ENGINE_CRASHED = "engine_crashed", Code.UNAVAILABLE, 503, _RETRY, _CRASHED
    """The worker's engine, or its upstream server, crashed."""
    ENGINE_STALLED = "engine_stalled", Code.UNAVAILABLE, 503, _RETRY, _CRASHED
    """A step of the engine took more than `--stall-timeout` seconds."""

    # An upstream server
    UPSTREAM_REFUSED = "upstream_refused", _INVALID, 400
    """The upstream server refused the request. The message quotes that server."""
    UPSTREAM_FAILED = "upstream_failed", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    """The upstream server failed, or its reply could not be understood."""
    UPSTREAM_STALLED = "upstream_stalled", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    """The upstream server sent nothing for `--stall-timeout` seconds."""
    UPSTREAM_NOT_FOUND = "upstream_not_found", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    """The upstream server lacks the route or the model. Check `--upstream`."""
    UPSTREAM_UNAUTHORIZED = "upstream_unauthorized", Code.UNAVAILABLE, 503, _RETRY, _AVOID
    """The upstream server refused the worker's key. Check `--upstream-api-key`."""
    STREAM_BROKEN = "stream_broken", Code.UNAVAILABLE, 503, _RETRY
    """An upstream server's answer broke off, and cannot be resumed. Send the request again."""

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
