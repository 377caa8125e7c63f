"""The types that replies are built as, and that OpenAPI describes.

A SkipJsonSchema field is sent because some client demands it, and is left out of OpenAPI.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tokenloom_gateway.limits.json_output import LongText

FinishReason = Literal["stop", "length", "tool_calls"]
# The members of the protos' Capability that tell a caller which requests to send.
Capability = Literal[
    "chat",
    "completion",
    "images",
    "tools",
    "reasoning",
    "output_format",
    "logprobs",
    "embed",
    "rerank",
    "classify",
]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Error(TypedDict):
    error: ErrorDetail


class ModelEntry(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int | None
    capabilities: NotRequired[list[Capability]]  # empty for an idle model that was never loaded
    # FastChat's clients read these two, and chat-ui the next two.
    parent: str | None
    permission: SkipJsonSchema[list[str]]
    providers: list[dict[str, Any]]
    architecture: dict[Literal["input_modalities"], list[str]]
    # Anthropic's clients list models on the same route.
    type: SkipJsonSchema[Literal["model"]]
    display_name: SkipJsonSchema[str]
    created_at: SkipJsonSchema[str]
    lifecycle: SkipJsonSchema[Literal["active"]]
    max_input_tokens: SkipJsonSchema[int | None]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelEntry]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class Alternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: Iterable[TokenLogprob]
    refusal: SkipJsonSchema[None]


class ToolCall(TypedDict):
    index: int
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class Answer(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[Annotated[str, Field("")]]
    reasoning: NotRequired[str]  # the same, under vLLM's newer name
    tool_calls: NotRequired[Annotated[list[ToolCall], Field([])]]


class ChatChoice(TypedDict):
    index: int
    message: Answer
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    token_ids: NotRequired[Iterable[int]]


class Stamp(TypedDict):
    created: int
    model: str
    system_fingerprint: str


class _Identified(TypedDict):
    id: str


class _Generated(_Identified, Stamp):
    usage: Usage | None


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: Iterable[ChatChoice]
    prompt_token_ids: NotRequired[Iterable[int]]


class TextLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: Iterable[float | None]
    top_logprobs: Iterable[dict[str, float] | None]
    text_offset: Iterable[int]


class TextChoice(TypedDict):
    index: int
    text: LongText
    logprobs: TextLogprobs | None
    finish_reason: FinishReason
    prompt_token_ids: NotRequired[Iterable[int]]
    token_ids: NotRequired[Iterable[int]]


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: Iterable[TextChoice]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: Iterable[Embedding]
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Tokens(TypedDict):
    tokens: Iterable[int]
    count: int
    max_model_len: int


class Prompt(TypedDict):
    prompt: LongText
