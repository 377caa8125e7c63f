"""Reads a request's JSON body into a pydantic model, or names what is wrong with it."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, TypeVar

import pydantic
from pydantic_core import ErrorDetails
from starlette.requests import Request

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import check_size, invalid, quoted
from tokenloom.internal.rpc.transport import MAX_BODY_WITH_IMAGES_BYTES, MAX_REQUEST_BYTES
from tokenloom_gateway.dialects.common.images.content import Conversation
from tokenloom_gateway.dialects.common.requests.unknown import (
    attributes_of,
    misspelling_of,
    unknown_fields,
)
from tokenloom_gateway.dialects.common.requests.unsupported import (
    asks_for_nothing,
    refuse_unsupported,
)
from tokenloom_gateway.limits import json_input
from tokenloom_gateway.limits.gzip_input import ENCODINGS
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_gateway.request_state import state_of

MAX_DEPTH = 128
MAX_FIELDS = 256

Body = TypeVar("Body", bound=pydantic.BaseModel)
Built = TypeVar("Built")
Location = Sequence[str | int]

_MEMBER_OF_A_UNION = r"[a-z-]+\[.*\]|str|[A-Z][a-z]+([A-Z][a-z]+)+"
_TOKEN_ID_FIELDS = ("input", "prompt", "tokens")


async def read(request: Request, model: type[Body], lenient: bool = False) -> Body:
    """A null field is an absent one. `lenient` refuses no field for being unsupported.

    Fields that `model` does not declare, at any depth, are noted as ignored. So are those that
    the body's own `ignored()` gives, if it has that method.
    """

    return await read_one_of(request, lambda _: (model, lenient), issubclass(model, Conversation))


async def read_one_of(
    request: Request,
    choose: Callable[[Collection[str]], tuple[type[Body], bool]],
    takes_images: bool = False,
) -> Body:
    """`choose` takes the names of the body's fields, and gives `read`'s model and `lenient`."""

    def parse() -> Body:
        check_size(len(raw), size_limit(raw))
        given = _read_object(raw, request.headers.get("content-encoding", "identity"))
        model, lenient = choose(given)
        state.given_fields = frozenset(given)
        fields = {key: value for key, value in given.items() if value is not None}
        for name in [name for name in fields if name not in attributes_of(model)]:
            if asks_for_nothing(name, fields[name]):
                del fields[name], given[name]
            elif not lenient:
                refuse_unsupported(name)
        _refuse_two_spellings(fields, model)
        if isinstance(named := fields.get("model"), str | None):
            fields["model"] = state.model_for(named)
        body = validate(model, fields)
        state.ignored.add(*getattr(body, "ignored", tuple)())
        state.ignored.add_unknown(unknown_fields(body, given))
        return body

    if takes_images:
        state_of(request).upload.limit_bytes = MAX_BODY_WITH_IMAGES_BYTES
    raw, state = await request.body(), state_of(request)
    try:
        return await LANES.run(len(raw), parse)
    finally:
        state.upload.leave_lane()


def size_limit(raw: bytes) -> int:
    """Only a body with images may be larger than usual. The mesh limits the text among them."""
    has_images = len(raw) > MAX_REQUEST_BYTES and b"base64" in raw
    return MAX_BODY_WITH_IMAGES_BYTES if has_images else MAX_REQUEST_BYTES


async def build(request: Request, work: Callable[[], Built], image_bytes: int = 0) -> Built:
    """Runs work that takes longer for a larger body, and off the event loop for a large one."""
    return await LANES.run(max(len(await request.body()), image_bytes), work)


@cache
def _spellings(model: type[pydantic.BaseModel]) -> list[Sequence[str]]:
    """Of each field that has several."""
    aliases = (getattr(f.validation_alias, "choices", ()) for f in model.model_fields.values())
    return [names for names in aliases if names]


def _refuse_two_spellings(fields: dict[str, Any], model: type[pydantic.BaseModel]) -> None:
    for names in _spellings(model):
        given = [name for name in names if name in fields]
        if given[1:] and fields[given[0]] != fields[given[1]]:
            raise invalid(given[1], f"is another name for {given[0]}, and differs from it")


def _read_object(raw: bytes, encoding: str) -> dict[str, Any]:
    """Whatever the content type says."""
    try:
        body = json_input.loads(raw)
    except ValueError as error:
        if encoding.lower() not in (*ENCODINGS, "identity"):
            problem = f"has the Content-Encoding {quoted(encoding)}; gzip and deflate are supported"
            raise invalid("body", problem, Reason.INVALID_JSON) from error
        raise invalid("body", f"is not valid JSON: {error}", Reason.INVALID_JSON) from error
    except RecursionError as error:
        raise invalid("body", f"nests more than {MAX_DEPTH} levels deep") from error
    if not isinstance(body, dict):
        raise invalid("body", "must be a JSON object")
    if len(body) > MAX_FIELDS:
        raise invalid("body", f"may have {MAX_FIELDS} fields, not {len(body)}")
    values, ids = _check_values(body, ())
    if values > json_input.MAX_VALUES or ids > json_input.MAX_TOKEN_IDS:
        raise json_input.too_many_values()
    return body


def validate(model: type[Body], body: dict[str, Any]) -> Body:
    try:
        return model.model_validate(body)
    except pydantic.ValidationError as error:
        first = _most_telling(error.errors(include_url=False))
        if first["type"] == "missing":
            _refuse_misspelling(first["loc"], body.keys() - attributes_of(model).keys())
        raise invalid(_path(_without_types(first["loc"])), _in_plain_words(first)) from error


def _in_plain_words(error: ErrorDetails) -> str:
    given, limits = error["input"], error.get("ctx", {})
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
    match error["type"]:
        case "missing":
            return "is required"
        case "too_long":
            return f"may have {limits['max_length']} entries, not {len(given)}"
        case "too_short" | "string_too_short" if limits["min_length"] == 1:
            return "must not be empty"
        case "model_type" | "model_attributes_type" | "dict_type":
            return "must be an object"
        case "extra_forbidden":
            return "is not supported"
        case "literal_error" if isinstance(given, str):
            return f"{problem}, not {quoted(given)}"
    return problem if problem[0].islower() else f"is not valid: {problem}"


def _refuse_misspelling(missing: Location, unknown: Collection[str]) -> None:
    """Only a request that fails anyway is refused for a typo: a near miss may be a real field."""
    if len(missing) == 1 and (typo := misspelling_of(str(missing[0]), unknown)):
        problem = f"is not a field. Did you mean {missing[0]}?"
        raise invalid(typo, problem, Reason.UNKNOWN_PARAMETER)


def _most_telling(errors: list[ErrorDetails]) -> ErrorDetails:
    """A union fails once for each member. A `type` that is not supported explains the rest."""
    of_first_field = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
    return min(
        of_first_field, key=lambda e: (e["loc"][-1:] != ("type",), e["type"] == "model_type")
    )


def _without_types(location: Location) -> Location:
    """pydantic puts the name of a union's member into the path."""
    return [key for key in location if not re.fullmatch(_MEMBER_OF_A_UNION, str(key))]


def _check_values(value: Any, location: Location) -> tuple[int, int]:
    """Returns how many keys and values are in it, and apart from those, how many token ids."""
    if len(location) >= MAX_DEPTH:
        raise invalid(_path(location[:1]), f"nests more than {MAX_DEPTH} levels deep")
    is_object = isinstance(value, dict)
    if not is_object and location[0] in _TOKEN_ID_FIELDS and all(type(i) is int for i in value):
        return 0, len(value)
    values, ids = len(value) * (2 if is_object else 1), 0
    for key, item in value.items() if is_object else enumerate(value):
        if isinstance(key, str) and not key.isascii() and _lone_surrogate(key):
            raise invalid(_path(location), "has a key with a lone surrogate")
        if isinstance(item, dict | list):
            inner_values, inner_ids = _check_values(item, (*location, key))
            values, ids = values + inner_values, ids + inner_ids
        elif location and isinstance(item, float) and not math.isfinite(item):
            raise invalid(_path((*location, key)), f"must be a finite number, not {item}")
        elif isinstance(item, str) and not item.isascii() and (half := _lone_surrogate(item)):
            problem = f"holds the lone surrogate {half!a}, which is half of a character"
            raise invalid(_path((*location, key)), problem)
    return values, ids


def _lone_surrogate(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return text[error.start]
    return ""


def _path(location: Location) -> str:
    def step(key: str | int) -> str:
        if isinstance(key, int):
            return f"[{key}]"
        return f".{key}" if re.fullmatch(r"\w{1,64}", key, re.ASCII) else f"[{quoted(key)}]"

    return "".join(step(key) for key in location[:8] if key != "[key]").lstrip(".") or "body"
