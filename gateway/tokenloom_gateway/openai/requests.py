"""The bodies that the OpenAI routes take."""

from typing import Annotated, Any, Literal, cast

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from tokenloom import Options
from tokenloom._rpc.failures import quoted
from tokenloom._rpc.transport import MAX_EMBED_INPUTS, MAX_MESSAGES

MAX_CHOICES = 128


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind != "text":
            raise ValueError(f"has a part of type {quoted(kind)}; only text is supported")
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f'must have parts like {{"type": "text", "text": "..."}}, unlike [{index}]'
            )
    return "\n".join(part["text"] for part in content)


def _as_prompts(prompt: Any) -> list[str | list[int]]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(item) is int for item in value)

    if isinstance(prompt, str) or is_ids(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(isinstance(item, str) or is_ids(item) for item in prompt):
        return prompt
    raise ValueError("must be a string, a list of token ids, or a list of either")


Integer = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool)]
# One bad entry is enough to report, and a million would be slow to collect.
FIRST_ERROR = Field(fail_fast=True)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(BaseModel):
    """Types only: ranges are the worker's to check, so that gRPC callers get the same rules."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Integer, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: Integer | None = None
    temperature: Number | None = None
    top_k: Integer | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    repetition_penalty: Number | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    logit_bias: dict[int, Number] | None = None
    seed: Integer | None = None
    stop: Annotated[list[str], FIRST_ERROR, BeforeValidator(_as_list)] | None = None
    stop_token_ids: Annotated[list[Integer], FIRST_ERROR] | None = None
    ignore_eos: bool | None = None
    include_stop_text: bool | None = Field(
        None, validation_alias=AliasChoices("include_stop_text", "include_stop_str_in_output")
    )
    priority: Integer | None = None
    cache_salt: str | None = None
    timeout: Number | None = None

    def options(self) -> Options:
        options = self.model_dump(include=set(Options.__annotations__), exclude_none=True)
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return cast(Options, options)


class Message(BaseModel):
    role: str
    content: Annotated[str, BeforeValidator(_join_text_parts)]
    name: str | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_turn(cls, turn: Any) -> Any:
        if not isinstance(turn, dict):
            raise ValueError("must be an object with a role and content")
        for name in ("tool_calls", "function_call", "audio", "images"):
            if turn.get(name):
                raise ValueError(f"has {name}, which is not supported")
        # Clients send an empty answer back with a null content.
        silent = turn.get("role") == "assistant" and turn.get("content") is None
        return turn | {"content": ""} if silent else turn


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(fail_fast=True, max_length=MAX_MESSAGES)]


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_as_prompts)]
    max_tokens: Integer | None = 16  # OpenAI's default on this route


class EmbeddingBody(BaseModel):
    model: str | None = None
    input: Annotated[
        list[str | list[int]], Field(max_length=MAX_EMBED_INPUTS), BeforeValidator(_as_prompts)
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = None
    truncate: bool = False
