"""The bodies and queries of the routes for files and batches."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from tokenloom.internal.rpc.failures import quoted
from tokenloom_gateway.dialects.common.requests.fields import Integer, at_most
from tokenloom_service.batches import ENDPOINTS
from tokenloom_service.durations import DAY_SECONDS, parse_seconds

_MAX_WINDOW_DAYS = 30
_MAX_WINDOW_CHARS = 32  # the text is stored, and repeated in messages


def window_seconds(window: str) -> int:
    seconds = int(parse_seconds(window) or 0) if len(window) <= _MAX_WINDOW_CHARS else 0
    if not 0 < seconds <= _MAX_WINDOW_DAYS * DAY_SECONDS:
        example = f"a time such as 24h, 30m or 7d, up to {_MAX_WINDOW_DAYS}d"
        raise ValueError(f"must be {example}, not {quoted(window)}")
    return seconds


def _checked_window(window: str) -> str:
    window_seconds(window)
    return window


def _checked_endpoint(endpoint: str) -> str:
    if endpoint not in ENDPOINTS:
        raise ValueError(f"must be one of {', '.join(ENDPOINTS)}, not {quoted(endpoint)}")
    return endpoint


class ExpiresAfter(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[Integer, Field(ge=1, lt=2**32)]


class FileFields(BaseModel):
    """Those of an upload's form, apart from the file."""

    purpose: Literal["batch"]
    expires_after: ExpiresAfter | None = None


_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class BatchBody(BaseModel):
    input_file_id: Annotated[str, Field(max_length=512)]
    """An uploaded file of requests."""
    endpoint: Annotated[
        str, AfterValidator(_checked_endpoint), Field(json_schema_extra={"enum": list(ENDPOINTS)})
    ]
    """The route that answers every line."""
    completion_window: Annotated[str, AfterValidator(_checked_window)] = "24h"
    """Lines that have no answer after this long fail. Up to `30d`."""
    metadata: Annotated[_Metadata, at_most(16)] | None = None
    """Only sent back. Up to 16 entries."""
    output_expires_after: ExpiresAfter | None = None
    """Its `seconds` sets how long the results are kept."""


class FileQuery(BaseModel):
    after: str = ""
    limit: Annotated[int, Field(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


class BatchQuery(BaseModel):
    after: str = ""
    limit: Annotated[int, Field(ge=1, le=100)] = 20
