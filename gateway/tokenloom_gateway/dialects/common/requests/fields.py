"""Field types and sampling fields that every dialect's bodies share."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, cast

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    WrapValidator,
    create_model,
)

from tokenloom import ChatOptions
from tokenloom.internal.parameters import SCALAR_TYPES, TABLE
from tokenloom.internal.rpc.failures import quoted
from tokenloom.internal.rpc.transport import MAX_LISTED_TOKENS

Json = dict[str, Any]

ALL_TOKENS = 2**31 - 1
IMPOSSIBLE_LOGPROB = -9999.0  # JSON has no infinity

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


class TextPart(BaseModel):
    type: str = Field(json_schema_extra={"enum": list(_TEXT_PARTS)})
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


def also(*names: str) -> Any:
    """An optional field that has several names."""
    return Field(None, validation_alias=AliasChoices(*names))


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "\n".join(text_of(part, index) for index, part in enumerate(content))


def text_of(part: Any, index: int, supported: str = "text is") -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    key = "text" if kind in _TEXT_PARTS else "refusal" if kind == "refusal" else None
    if isinstance(kind, str) and not key:
        raise ValueError(f"has a part of type {quoted(kind)}; only {supported} supported")
    text = part.get(key) if key else None
    if not isinstance(text, str):
        raise ValueError(
            f'must have parts like {{"type": "text", "text": "..."}}, unlike [{index}]'
        )
    return text


def _entry_by_entry(value: Any, validate: Callable[[Any], Any]) -> Any:
    if not isinstance(value, dict):
        return validate(value)
    valid: dict[Any, Any] = {}
    for key, item in value.items():
        valid |= validate({key: item})
    return valid


def at_most(count: int) -> BeforeValidator:
    """Counts entries before any is validated."""

    def check(value: Any) -> Any:
        if isinstance(value, dict | list) and len(value) > count:
            raise ValueError(f"may have {count} entries, not {len(value)}")
        return value

    return BeforeValidator(check)


# One bad entry is enough to report. A million errors would be slow to collect.
FIRST_ERROR = Field(fail_fast=True)
FIRST_BAD_ENTRY = WrapValidator(_entry_by_entry)  # the same, for a dict
_LISTED_TOKENS = at_most(MAX_LISTED_TOKENS)
Integer = Annotated[int, BeforeValidator(_not_bool)]
# To vLLM, -1 means as many as fit.
TokensToKeep = Annotated[Integer, AfterValidator(lambda keep: ALL_TOKENS if keep == -1 else keep)]
Number = Annotated[float, BeforeValidator(_not_bool)]
Text = Annotated[str, BeforeValidator(_join_text_parts, str | list[TextPart | RefusalPart])]
Texts = Annotated[list[str], FIRST_ERROR, BeforeValidator(_as_list, str | list[str])]


_BY_SCALAR_TYPE: Mapping[type, Any] = {int: Integer, float: Number, bool: bool}
_COLLECTION_TYPES: Mapping[str, Any] = {
    "logit_bias": Annotated[dict[int, Number], FIRST_BAD_ENTRY, _LISTED_TOKENS],
    "stop": Texts,
    "stop_token_ids": Annotated[list[Integer], FIRST_ERROR, _LISTED_TOKENS],
}


def _parameter_field(name: str) -> Any:
    kind = _COLLECTION_TYPES.get(name) or _BY_SCALAR_TYPE[SCALAR_TYPES[name]]
    names = AliasChoices(name, *TABLE[name].aliases) if TABLE[name].aliases else None
    return kind | None, Field(None, validation_alias=names)


class _LeadingFields(BaseModel):
    model: str | None = None
    """Optional while only one model is served, or with `--default-model`."""
    stream: bool = False
    """Sends the answer as server-sent events."""


if TYPE_CHECKING:  # mypy cannot follow a base class that is made at run time
    _ParameterFields = _LeadingFields
else:
    _fields = {name: _parameter_field(name) for name in TABLE}
    _ParameterFields = create_model("_ParameterFields", __base__=_LeadingFields, **_fields)


class SamplingBody(_ParameterFields):
    """Types only: ranges are the worker's to check, so that gRPC callers get the same rules."""

    # The worker's name for a field, and this dialect's.
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {}

    truncate_prompt_tokens: TokensToKeep | None = None
    """Cuts a longer prompt to its BOS and its end. -1 keeps as many tokens as fit."""
    truncation_side: Literal["left", "right"] | None = None
    """`right` cuts the end of the prompt instead."""
    priority: Integer | None = None
    """A lower number runs first."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""
    timeout: Number | None = None
    """Seconds after which the request fails."""

    def options(self) -> ChatOptions:
        return self._given(
            *TABLE,
            "model",
            "priority",
            "cache_salt",
            "timeout",
            "truncate_prompt_tokens",
            "truncation_side",
        )

    def field_names(self) -> Mapping[str, str]:
        return self.FIELD_NAMES

    def ignored(self) -> Iterable[str]:
        """The declared fields, or parts of them, that `options` leaves out, for the header."""
        return ()

    def implied_hints(self) -> Collection[str]:
        """Those in `options` that the caller did not give. A worker may ignore them unnamed."""
        return ()

    def _given(self, *names: str) -> ChatOptions:
        return cast(ChatOptions, self.model_dump(include=set(names), exclude_none=True))


def present(**options: Any) -> ChatOptions:
    return cast(ChatOptions, {name: value for name, value in options.items() if value is not None})
