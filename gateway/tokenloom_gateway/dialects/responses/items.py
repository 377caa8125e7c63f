"""The items of a request's input, and the conversation that they stand for."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from tokenloom_gateway.dialects.common.images.content import Content, Picture, for_turn, pictures_in
from tokenloom_gateway.dialects.common.requests.fields import FIRST_ERROR, Json
from tokenloom_gateway.dialects.responses.custom_input import as_arguments
from tokenloom_gateway.dialects.responses.tools import Tool, qualified

_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "reasoning": (),
    "additional_tools": ("tools",),
    "item_reference": ("id",),
}
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")


def as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class InputItem(BaseModel):
    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "reasoning",
        "additional_tools",
        "item_reference",
    ] = "message"
    id: Any = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: Annotated[str, Field(max_length=128)] | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content | None = None
    tools: Annotated[list[Tool], FIRST_ERROR] | None = None

    @model_validator(mode="before")
    @classmethod
    def _type_references(cls, item: Any) -> Any:
        """A reference may leave its type out."""
        if isinstance(item, dict) and {k for k, v in item.items() if v is not None} == {"id"}:
            return {"type": "item_reference", "id": item["id"]}
        return item

    @model_validator(mode="after")
    def _check(self) -> "InputItem":
        for name in _REQUIRED[self.type]:
            if getattr(self, name) is None:
                raise ValueError(f"is a {self.type}, and must have {name}")
        return self

    def pictures(self, field: str) -> Iterator[tuple[str, Picture]]:
        if self.type in _RESULTS:
            return pictures_in(self.output, f"{field}.output", "tool")
        role = self.role if self.role and self.type == "message" else "assistant"
        return pictures_in(self.content, f"{field}.content", role)

    def call(self) -> Json:
        is_custom = self.type == "custom_tool_call"
        arguments = as_arguments(self.input or "") if is_custom else self.arguments
        name = qualified(self.name or "", self.namespace)
        return {"id": self.call_id, "name": name, "arguments": arguments}


def turns_of(items: Iterable[InputItem]) -> list[Json]:
    turns: list[Json] = []
    for item in items:
        if item.type in _RESULTS:
            output = for_turn(item.output)
            turns.append({"role": "tool", "content": output, "tool_call_id": item.call_id})
        elif item.type == "message" and item.role != "assistant":
            turns.append({"role": item.role, "content": for_turn(item.content)})
        elif item.type != "additional_tools":
            _add_to_answer(turns, item)
    return turns


def _add_to_answer(turns: list[Json], item: InputItem) -> None:
    """Reasoning, a message and calls are separate items of one assistant's turn."""
    last = turns[-1] if turns else {}
    if last.get("role") != "assistant" or (item.type not in _CALLS and last["content"]):
        turns.append(last := {"role": "assistant", "content": "", "tool_calls": []})
    if item.type in _CALLS:
        last["tool_calls"].append(item.call())
    else:
        last["content" if item.type == "message" else "reasoning"] = item.content
