"""A unary call that goes on to the next replica when one fails. No thread waits for it."""

import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import grpc

from tokenloom._errors import TokenloomError
from tokenloom.internal.reasons import Reason, Recovery, recovery
from tokenloom.internal.routing.routes import Route
from tokenloom.internal.rpc import failures

# Begins the call on a replica that it has not tried, with the seconds left. None if there is none.
Begin = Callable[[float | None], tuple[Any, Route] | None]


class UnaryCall(Future[Any]):
    """`error` is the result if no replica can be tried."""

    def __init__(self, begin: Begin, error: TokenloomError, deadline: float | None) -> None:
        super().__init__()
        self._begin = begin
        self._deadline = deadline
        self._try_next(error)

    def _try_next(self, error: TokenloomError) -> None:
        movable = error.retryable or Recovery.SEEK_SUPPORT in recovery(error)
        if movable and not self.cancelled():
            left = None if self._deadline is None else self._deadline - time.monotonic()
            if left is not None and left <= 0:  # gRPC would send it, and a quick reply could win
                error = failures.timed_out("the call")
            elif begun := self._begin(left):
                self._follow(*begun)
                return
        with suppress(InvalidStateError):  # cancelled meanwhile
            self.set_exception(error)

    def _follow(self, attempt: Any, route: Route) -> None:
        def take_result(_: object) -> None:
            if attempt.cancelled():
                self._try_next(Reason.UNREACHABLE.error(f"{route.address} does not answer"))
            elif attempt.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._try_next(failures.timed_out("the call"))
            elif attempt.code() == grpc.StatusCode.UNIMPLEMENTED:
                problem = f"is served at {route.address} by a release that lacks this operation"
                self._try_next(failures.invalid("model", problem, Reason.UNSUPPORTED_OPERATION))
            elif isinstance(failure := attempt.exception(), grpc.RpcError):
                self._try_next(failures.from_rpc(failure, route.address))
            else:
                with suppress(InvalidStateError):
                    self.set_result(attempt.result())

        self.add_done_callback(lambda _: attempt.cancel())
        attempt.add_done_callback(take_result)
