"""A request's system text and messages, and the turns that they stand for."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, model_validator

from tokenloom.internal.images import check_role
from tokenloom_gateway.dialects.anthropic.tools import ToolDefinition, ToolReference
from tokenloom_gateway.dialects.common.images.content import (
    Content,
    Picture,
    Source,
    items_of,
    pictures_in,
)
from tokenloom_gateway.dialects.common.requests.fields import FIRST_ERROR, Json, TextPart

_REQUIRED = {
    "text": ("text",),
    "image": ("source",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
    "tool_addition": ("tool",),
    "tool_removal": ("tool",),
}
_NOTICES = {
    "tool_addition": "The tool {} is available.",
    "tool_removal": "The tool {} is no longer available.",
}
_BILLING_LINE = "x-anthropic-billing-header:"


def _references_as_text(content: Any) -> Any:
    """A search for tools answers with references. The model is shown every tool anyway."""
    return list(map(_reference_as_text, content)) if isinstance(content, list) else content


def _reference_as_text(part: Any) -> Any:
    if not isinstance(part, dict) or part.get("type") != "tool_reference":
        return part
    if not isinstance(name := part.get("tool_name"), str):
        raise ValueError("has a tool_reference, which must have a tool_name")
    return {"type": "text", "text": _NOTICES["tool_addition"].format(name)}


class ContentBlock(BaseModel):
    type: Literal[
        "text",
        "image",
        "tool_use",
        "tool_result",
        "thinking",
        "redacted_thinking",
        "tool_addition",
        "tool_removal",
    ]
    text: str | None = None
    source: Source | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: Annotated[Content | None, BeforeValidator(_references_as_text)] = None
    is_error: bool | None = None
    tool: ToolReference | ToolDefinition | None = None
    cache_control: Any = None

    @model_validator(mode="after")
    def _check(self) -> "ContentBlock":
        for name in _REQUIRED.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"is a block of type {self.type}, and must have {name}")
        return self

    def as_result(self) -> list[str | Picture]:
        items = items_of(self.content)
        if self.is_error and isinstance(items[0], str):
            return [f"Error: {items[0]}", *items[1:]]
        return ["Error: ", *items] if self.is_error else items

    def as_item(self) -> str | Picture:
        if self.source and self.type == "image":
            return self.source
        if self.tool and self.type in _NOTICES:
            return _NOTICES[self.type].format(self.tool.name)
        return self.text or ""


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock], FIRST_ERROR, BeforeValidator(_as_blocks, str | list[ContentBlock])
    ]

    def pictures(self, field: str) -> Iterator[tuple[str, Picture]]:
        for index, block in enumerate(self.content):
            if block.type == "tool_result":
                yield from pictures_in(block.content, f"{field}[{index}].content", "tool")
            elif block.source and block.type == "image":
                check_role(self.role, f"{field}[{index}]")
                yield f"{field}[{index}]", block.source

    def turns(self) -> list[Json]:
        """Results of tools come first, as turns of their own."""
        results = [
            {
                "role": "tool",
                "tool_call_id": block.tool_use_id,
                "content": block.as_result(),
            }
            for block in self._of("tool_result")
        ]
        calls = [{"id": b.id, "name": b.name, "arguments": b.input} for b in self._of("tool_use")]
        own = {
            "role": self.role,
            "content": [block.as_item() for block in self._of("text", "image", *_NOTICES)],
            "reasoning": "\n".join(block.thinking or "" for block in self._of("thinking")),
            "tool_calls": calls,
        }
        return results if results and len(results) == len(self.content) else [*results, own]

    def _of(self, *kinds: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type in kinds]


class SystemBlock(BaseModel):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str
    cache_control: Any = None


System = Annotated[
    list[SystemBlock], FIRST_ERROR, BeforeValidator(_as_blocks, str | list[TextPart])
]


def has_billing_line(system: list[SystemBlock]) -> bool:
    return bool(system) and system[0].text.startswith(_BILLING_LINE)


def system_text(system: list[SystemBlock]) -> str:
    """Claude Code's first line differs between requests, so no prefix after it would be cached."""
    text = "\n".join(block.text for block in system)
    return text.partition("\n")[2] if has_billing_line(system) else text
