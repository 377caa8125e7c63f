"""The types that replies are built as, and that OpenAPI describes.

A SkipJsonSchema field is sent because some client demands it, and is left out of OpenAPI.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tokenloom_gateway.dialects.openai.shapes import TokenLogprob

ItemStatus = Literal["completed", "incomplete", "in_progress"]


class OutputPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[SkipJsonSchema[list[str]]]
    logprobs: NotRequired[Annotated[Iterable[TokenLogprob], Field([])]]


class _OutputItem(TypedDict):
    id: str
    status: ItemStatus


class OutputText(_OutputItem):
    type: Literal["message", "reasoning"]
    role: NotRequired[SkipJsonSchema[Literal["assistant"]]]
    summary: NotRequired[SkipJsonSchema[list[str]]]
    content: list[OutputPart]


class CallHead(_OutputItem):
    call_id: str
    name: str
    namespace: NotRequired[Annotated[str, Field("")]]


class OutputCall(CallHead):
    type: Literal["function_call"]
    arguments: str


class OutputFreeformCall(CallHead):
    type: Literal["custom_tool_call"]
    input: str


OutputItem = OutputText | OutputCall | OutputFreeformCall


class ResponseUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens_details: dict[Literal["reasoning_tokens"], int]


class _ResponseIdentity(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str


class _ResponseOutcome(TypedDict):
    status: Literal[ItemStatus, "queued", "failed", "cancelled"]
    completed_at: int | None
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[OutputItem]
    usage: ResponseUsage | None


class _ResponseSettings(TypedDict):
    tools: list[dict[str, Any]]
    store: bool
    instructions: SkipJsonSchema[str | None]
    tool_choice: SkipJsonSchema[str | dict[str, Any]]
    parallel_tool_calls: SkipJsonSchema[bool]
    reasoning: SkipJsonSchema[dict[str, str | None]]
    metadata: SkipJsonSchema[dict[str, str] | None]
    max_output_tokens: SkipJsonSchema[int | None]
    max_tool_calls: SkipJsonSchema[int | None]
    text: SkipJsonSchema[dict[str, Any]]
    temperature: SkipJsonSchema[float]
    top_p: SkipJsonSchema[float]
    presence_penalty: SkipJsonSchema[float]
    frequency_penalty: SkipJsonSchema[float]
    top_logprobs: SkipJsonSchema[int]
    prompt_cache_key: SkipJsonSchema[str | None]
    safety_identifier: SkipJsonSchema[str | None]
    previous_response_id: SkipJsonSchema[str | None]
    truncation: SkipJsonSchema[Literal["disabled"]]
    background: SkipJsonSchema[bool]
    service_tier: SkipJsonSchema[Literal["default"]]
    error: SkipJsonSchema[None]


class ResponseHead(_ResponseIdentity, _ResponseSettings):
    """What is known of a response before its first token."""


class Response(_ResponseIdentity, _ResponseOutcome, _ResponseSettings):
    pass


class ItemList(TypedDict):
    object: Literal["list"]
    data: Iterable[dict[str, Any]]
    first_id: str
    last_id: str
    has_more: bool


class Deleted(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool
