"""What the middlewares and the route of one HTTP request share."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.types import Scope, Send

from tokenloom_gateway.ignored import IgnoredFields
from tokenloom_gateway.limits.uploads import Upload

_SCOPE_KEY = "tokenloom"
_CLIENT_LEFT = 499  # as nginx has it


@dataclass(slots=True, kw_only=True)
class RequestState:
    # Set by ModelPaths, the outermost of our middlewares.
    upload: Upload
    server_send: Send  # skips our middlewares
    path_model: str | None  # the NAME in /models/NAME/ROUTE
    # From the name in a body, or None, to the model that is meant. None means the only model.
    model_for: Callable[[str | None], str | None]

    # What the reply's ids and times are made of. A resumed stream has those of its first request.
    reply_key: str = field(default_factory=lambda: secrets.token_hex(16))
    created_at: int = field(default_factory=lambda: int(time.time()))

    # Set by Observation.
    request_id: str = ""

    # Set when the body is read. Fields that are null count too.
    given_fields: frozenset[str] = frozenset()
    fetched_digest: str = ""  # of the images that its URLs gave
    # A route may add to these until its reply begins. Admission writes them as a header.
    ignored: IgnoredFields = field(default_factory=IgnoredFields)

    # The outcome, which Observation reports.
    status: int = _CLIENT_LEFT
    refusal: str = ""  # the reason of the error that was the reply
    key_name: str = ""

    def attach_to(self, scope: Scope) -> None:
        scope[_SCOPE_KEY] = self


def state_of(request: Request | Scope) -> RequestState:
    state: RequestState = request[_SCOPE_KEY]
    return state
