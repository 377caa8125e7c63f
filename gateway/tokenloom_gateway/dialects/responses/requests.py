"""The body of /v1/responses."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo, field_validator

from tokenloom import ChatOptions
from tokenloom.internal.rpc.failures import invalid
from tokenloom.internal.rpc.transport import MAX_MESSAGES
from tokenloom_gateway.dialects.common.images.content import Conversation, Picture
from tokenloom_gateway.dialects.common.requests.fields import (
    FIRST_BAD_ENTRY,
    FIRST_ERROR,
    Integer,
    Json,
    SamplingBody,
    at_most,
    present,
)
from tokenloom_gateway.dialects.openai.requests import ResponseFormat
from tokenloom_gateway.dialects.responses.items import InputItem, as_items, turns_of
from tokenloom_gateway.dialects.responses.tools import Tool, Toolbox, ToolChoice, refuse_hosted

_MAX_METADATA = 4096  # OpenAI takes 16
_LOGPROBS = "message.output_text.logprobs"
_ONLY_ECHOED = ("max_tool_calls", "prompt_cache_key", "safety_identifier")
_Label = Annotated[str, Field(coerce_numbers_to_str=True)]  # often a user's id


class TextOptions(BaseModel):
    format: ResponseFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponsesBody(SamplingBody, Conversation):
    FIELD_NAMES = {  # noqa: RUF012 (a ClassVar of the base)
        "json_schema": "text.format",
        "logprobs": "top_logprobs",
        "max_tokens": "max_output_tokens",
        "messages": "input",
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[
        list[InputItem],
        Field(fail_fast=True, max_length=MAX_MESSAGES),
        BeforeValidator(as_items, str | list[InputItem]),
    ]
    """A question, or items: messages, calls and their outputs, reasoning, `additional_tools`."""
    instructions: str | None = None
    """A system message."""
    max_output_tokens: Integer | None = None
    """The longest answer."""
    tools: Annotated[list[Tool], FIRST_ERROR] = []  # noqa: RUF012 (pydantic copies it)
    """Functions, custom tools and namespaces. Any other tool is ignored."""
    tool_choice: Annotated[ToolChoice, BeforeValidator(refuse_hosted)] = "auto"
    """Also one tool, or a list of `allowed_tools`."""
    parallel_tool_calls: bool = True
    """False allows only one call in an answer."""
    text: TextOptions = TextOptions()
    """Its `format` is honoured, and its `verbosity` is ignored."""
    reasoning: ReasoningOptions = ReasoningOptions()
    """Its `effort` is a hint. The reasoning comes whole, with no summary."""
    include: Annotated[list[str], FIRST_ERROR] | None = None
    """Only `message.output_text.logprobs` is honoured."""
    top_logprobs: Integer | None = None
    """Alternatives for each token, up to 20. Needs `include`."""
    metadata: Annotated[dict[str, str], FIRST_BAD_ENTRY, at_most(_MAX_METADATA)] | None = None
    """Only sent back."""
    chat_template_kwargs: Json | None = None
    """Further variables for the chat template."""
    max_tool_calls: Integer | None = None
    """Only sent back."""
    prompt_cache_key: _Label | None = None
    """Only sent back."""
    safety_identifier: _Label | None = None
    """Only sent back."""
    store: bool | None = None
    """False keeps the response out of the store."""
    previous_response_id: str | None = None
    """Continues the conversation of this stored response."""
    background: bool = False
    """The store runs the response, so that it outlives the connection."""

    @field_validator("background")
    @classmethod
    def _needs_storing(cls, background: bool, info: ValidationInfo) -> bool:
        if background and info.data.get("store") is False:
            raise ValueError('cannot be combined with "store": false')
        return background

    def references(self) -> dict[int, str]:
        """The ids of stored items, by their place in `input`."""
        return {i: str(it.id) for i, it in enumerate(self.input) if it.type == "item_reference"}

    @cached_property
    def toolbox(self) -> Toolbox:
        lists = {"tools": self.tools}
        lists |= {f"input[{i}].tools": it.tools for i, it in enumerate(self.input) if it.tools}
        return Toolbox(lists, self.tool_choice)

    def pictures(self) -> Iterator[tuple[str, Picture]]:
        for index, item in enumerate(self.input):
            yield from item.pictures(f"input[{index}]")

    def turns(self) -> list[Json]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*system, *turns_of(self.input)]

    def options(self) -> ChatOptions:
        if self.top_logprobs and _LOGPROBS not in (self.include or ()):
            raise invalid("top_logprobs", f'needs "include": ["{_LOGPROBS}"]')
        own = present(
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            logprobs=(self.top_logprobs or 0) if _LOGPROBS in (self.include or ()) else None,
        )
        return (
            super().options()
            | self._given("parallel_tool_calls", "chat_template_kwargs")
            | self.toolbox.options()
            | own
            | (self.text.format.options() if self.text.format else {})
        )

    def field_names(self) -> Mapping[str, str]:
        return {**super().field_names(), **self.toolbox.field_names}

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from self.toolbox.ignored()
        if self.text.verbosity not in (None, "medium"):
            yield "text.verbosity"
        yield from (name for name in _ONLY_ECHOED if getattr(self, name) is not None)
        yield from (f"include[{name}]" for name in self.include or () if name != _LOGPROBS)
