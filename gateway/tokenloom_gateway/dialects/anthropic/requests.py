"""The body of /v1/messages."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from tokenloom import ChatOptions
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.internal.rpc.transport import MAX_MESSAGES
from tokenloom.internal.thinking import SWITCH_FIELD, SWITCHED_ON
from tokenloom_gateway.dialects.anthropic.content import (
    InputMessage,
    System,
    has_billing_line,
    system_text,
)
from tokenloom_gateway.dialects.anthropic.tools import (
    BuiltInTool,
    CustomTool,
    Tool,
    ToolDefinition,
    ToolUse,
)
from tokenloom_gateway.dialects.common.images.content import Conversation, Picture
from tokenloom_gateway.dialects.common.requests.fields import (
    FIRST_ERROR,
    Integer,
    Json,
    SamplingBody,
    Texts,
    at_most,
    present,
)

_DEFAULT_EFFORT = "high"  # at Anthropic
_MAX_TOOLS = 1024  # built-in ones too. A worker takes 256 of the others.


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class MessagesBody(SamplingBody, Conversation):
    FIELD_NAMES = {  # noqa: RUF012 (a ClassVar of the base)
        SWITCH_FIELD: "thinking",
        "continue_final_message": "messages (ending in an assistant's turn)",
        "json_schema": "output_config.format",
        "reasoning_budget": "thinking.budget_tokens",
        "reasoning_effort": "thinking",
        "stop": "stop_sequences",
    }

    messages: Annotated[list[InputMessage], Field(fail_fast=True, max_length=MAX_MESSAGES)]
    """Blocks of type `text`, `image`, `thinking`, `tool_use`, `tool_result`, `tool_reference`,
    `tool_addition` and `tool_removal`. A last turn of the assistant's is continued."""
    system: System | None = None
    """A system message."""
    stop_sequences: Texts | None = None
    """Texts that end the answer."""
    tools: Annotated[list[Tool], FIRST_ERROR, at_most(_MAX_TOOLS)] | None = None
    """Custom tools. A built-in tool is ignored."""
    tool_choice: ToolUse = ToolUse(type="auto")
    """A choice that demands a built-in tool is refused."""
    thinking: Thinking = Thinking(type="disabled")
    """Off by default. `adaptive` leaves it to the model. `budget_tokens` is enforced."""
    output_config: OutputConfig = OutputConfig()
    """A JSON schema in `format`, and the `effort` of thinking. For thinking of type `enabled`, the
    default effort is `high`, or the model's own level if its template rejects `high`."""
    output_format: OutputFormat | None = None
    """The place of `output_config.format` while it was in beta."""
    chat_template_kwargs: Json | None = None
    """Further variables for the chat template."""
    cache_control: Any = None
    """Only changes how `usage` is counted. Prefixes are always cached."""

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def asks_for_caching(self) -> bool:
        """Prefixes are always cached. As at Anthropic, usage counts them apart only on request."""
        blocks = (block for message in self.messages for block in message.content)
        marked = (self, *(self.system or ()), *self._custom_tools.values(), *blocks)
        return has_billing_line(self.system or []) or any(part.cache_control for part in marked)

    def pictures(self) -> Iterator[tuple[str, Picture]]:
        for index, message in enumerate(self.messages):
            yield from message.pictures(f"messages[{index}].content")

    def turns(self) -> list[Json]:
        text = system_text(self.system or [])
        system = [{"role": "system", "content": text}] if text else []
        return [*system, *(turn for message in self.messages for turn in message.turns())]

    def options(self) -> ChatOptions:
        self._refuse_built_in_choice()
        output_format = self.output_config.format or self.output_format
        return super().options() | present(
            stop=self.stop_sequences,
            tools=[tool.function() for tool in self._custom_tools.values()],
            tool_choice=self.tool_choice.choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._effort(),
            reasoning_budget=self.thinking.budget_tokens,
            json_schema=output_format and output_format.schema_,
            continue_final_message=bool(self.messages) and self.messages[-1].role == "assistant",
            chat_template_kwargs=self._variables(),
        )

    def field_names(self) -> Mapping[str, str]:
        names = dict(super().field_names())
        if self.thinks and self.output_config.effort:
            names["reasoning_effort"] = "output_config.effort"
        # A worker counts the tools that it was sent, and refuses more than it takes.
        for sent, given in enumerate(islice(self._custom_tools, _MAX_TOOLS)):
            names[f"tools[{sent}].name"] = f"{given}.name"
            names[f"tools[{sent}].parameters"] = f"{given}.input_schema"
        return names

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"tools[{tool.type}]" for tool in self._built_in_tools())
        if self.output_config.effort not in (None, _DEFAULT_EFFORT) and not self.thinks:
            yield "output_config.effort"

    def implied_hints(self) -> Collection[str]:
        return () if self.output_config.effort else ("reasoning_effort",)

    def _variables(self) -> Json | None:
        """A worker names the switch if its model cannot think, and not for a rejected level."""
        if self._effort() in (None, "none"):
            return self.chat_template_kwargs
        return SWITCHED_ON | (self.chat_template_kwargs or {})

    def _effort(self) -> str | None:
        """An effort turns thinking on. A worker leaves out a level that its template rejects."""
        if not self.thinks:
            return "none"
        demanded = self.thinking.type == "enabled"
        return self.output_config.effort or (_DEFAULT_EFFORT if demanded else None)

    @cached_property
    def _custom_tools(self) -> dict[str, CustomTool]:
        """By field. System messages can add, replace and remove tools, and the last one counts."""
        defined: dict[str, tuple[str, CustomTool]] = {}
        removed: set[str] = set()
        for at, message in enumerate(self.messages):
            for index, block in enumerate(message.content):
                if block.tool and block.type == "tool_removal":
                    removed.add(block.tool.name)
                elif block.tool and block.type == "tool_addition":
                    removed.discard(block.tool.name)
                    if isinstance(block.tool, ToolDefinition):
                        field = f"messages[{at}].content[{index}].tool.definition"
                        defined[block.tool.name] = field, block.tool.definition
        listed = {
            f"tools[{index}]": tool
            for index, tool in enumerate(self.tools or ())
            if isinstance(tool, CustomTool) and tool.name not in defined
        }
        offered = listed | dict(defined.values())
        return {field: tool for field, tool in offered.items() if tool.name not in removed}

    def _built_in_tools(self) -> list[BuiltInTool]:
        return [tool for tool in self.tools or () if isinstance(tool, BuiltInTool)]

    def _refuse_built_in_choice(self) -> None:
        choice, built_in = self.tool_choice, self._built_in_tools()
        has_no_other = choice.type == "any" and not self._custom_tools
        for tool in built_in:
            if has_no_other or (choice.type == "tool" and choice.name == tool.name):
                kind = quoted(tool.type)
                problem = f"demands a tool of type {kind}, and only custom tools are supported"
                raise invalid("tool_choice", problem, Reason.UNSUPPORTED_PARAMETER)
