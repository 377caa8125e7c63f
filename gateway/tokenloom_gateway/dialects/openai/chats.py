"""The body of a chat completion."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tokenloom import ChatOptions
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom_gateway.dialects.common.images.content import Conversation, Picture, pictures_in
from tokenloom_gateway.dialects.common.requests.fields import (
    FIRST_ERROR,
    Integer,
    Json,
    present,
)
from tokenloom_gateway.dialects.openai.messages import Messages
from tokenloom_gateway.dialects.openai.reasoning import ReasoningFields
from tokenloom_gateway.dialects.openai.requests import GenerationBody


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    name: str


class NamedToolChoice(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(ReasoningFields, GenerationBody, Conversation):
    FIELD_NAMES = {  # noqa: RUF012 (a ClassVar of the base)
        "tools[].name": "tools[].function.name",
        "tools[].parameters": "tools[].function.parameters",
    }

    messages: Messages | str = Field(description="Turns, or as in FastChat a finished prompt.")
    tools: Annotated[list[FunctionTool], FIRST_ERROR] | None = None
    """Functions that the model may call."""
    tool_choice: NamedToolChoice | str | None = Field(
        None, description="auto, none or required; or a tool, which TGI's clients give by name."
    )
    parallel_tool_calls: bool | None = None
    """False allows only one call in an answer."""
    logprobs: bool = False
    """Gives each token's log-probability."""
    top_logprobs: Integer | None = None
    """Alternatives for each token, up to 20. Needs `logprobs`."""
    chat_template_kwargs: Json | None = None
    """Further variables for the chat template."""
    continue_final_message: bool = False
    """Continues the last message, which is the assistant's."""
    add_generation_prompt: bool | None = None
    """Must be the opposite of `continue_final_message`."""

    def field_names(self) -> Mapping[str, str]:
        told = {} if self.top_logprobs is None else {"logprobs": "top_logprobs"}
        return {**super().field_names(), **told, **self.reasoning_names()}

    @property
    def is_templated(self) -> bool:
        return not isinstance(self.messages, str)

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from self.overruled()
        if not self.is_templated:
            yield from self.reasoning_names().values()
        elif self.add_special_tokens:  # a template writes its own
            yield "add_special_tokens"

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    def pictures(self) -> Iterator[tuple[str, Picture]]:
        for index, message in enumerate(self.messages if isinstance(self.messages, list) else ()):
            yield from pictures_in(message.content, f"messages[{index}].content", message.role)

    def turns(self) -> list[Json] | str:
        if isinstance(self.messages, str):
            return self.messages
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{index}].content", "must be a string, or a list of parts")
        return [message.turn() for message in self.messages]

    def options(self) -> ChatOptions:
        if self.add_generation_prompt == self.continue_final_message:
            problem = "must be false with continue_final_message, and true without it"
            raise invalid("add_generation_prompt", problem, Reason.UNSUPPORTED_PARAMETER)
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", 'needs "logprobs": true')
        own = self._given(
            *("tools", "tool_choice", "parallel_tool_calls"),
            *("chat_template_kwargs", "continue_final_message"),
        )
        if isinstance(self.messages, str):
            for name in filter(own.get, own):
                raise invalid(name, "needs messages to be a list")
            own = {}
        else:
            own |= self.reasoning_options(self.chat_template_kwargs)
        names = {tool.function.name for tool in self.tools or ()} - {"auto", "none", "required"}
        if isinstance(self.tool_choice, str) and self.tool_choice in names:
            own["tool_choice"] = {"name": self.tool_choice}
        top = (self.top_logprobs or 0) if self.logprobs else None
        return super().options() | own | present(logprobs=top)
