"""A request's tools: checked, and put in the shape that templates expect."""

import re
from typing import Any

from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.text.json_text import read_object

MAX_TOOLS = 256
MAX_TOOL_BYTES = 2**20  # of all tools together
_MAX_CALL_VALUES = 2**19  # each JSON value becomes an object, and a call has about eight
NAME = r"[A-Za-z0-9_.:/-]{1,128}"


def offered(chat: pb.Chat) -> list[pb.Tool]:
    """The tools that the model is shown."""
    return [] if chat.tool_choice == pb.TOOL_CHOICE_NONE else list(chat.tools)


def grammar_field(spec: pb.GenerationSpec) -> str:
    """The field that puts the answer under a grammar, if any does."""
    return spec.output_format.WhichOneof("kind") or ("tools" if offered(spec.chat) else "")


def parameters_field(index: int) -> str:
    return f"tools[{index}].parameters"


def check_tools(chat: pb.Chat) -> None:
    if len(chat.tools) > MAX_TOOLS:
        raise invalid("tools", f"may have {MAX_TOOLS} entries, not {len(chat.tools)}")
    if sum(tool.ByteSize() for tool in chat.tools) > MAX_TOOL_BYTES:
        raise invalid("tools", f"may have {MAX_TOOL_BYTES} bytes in all")
    names = [tool.name for tool in chat.tools]
    for index, name in enumerate(names):
        if not re.fullmatch(NAME, name):
            problem = f"must be 1 to 128 letters, digits and _.:/-, not {quoted(name)}"
            raise invalid(f"tools[{index}].name", problem)
        if name in names[:index]:
            raise invalid(f"tools[{index}].name", f"repeats {quoted(name)}")
    required = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if chat.tool_choice not in pb.ToolChoice.values() or (chat.tool_name and not required):
        raise invalid("tool_choice", "must be auto, none or required; only the last takes a name")
    if chat.tool_name and chat.tool_name not in names:
        raise invalid("tool_choice", f"names {quoted(chat.tool_name)}, which is not among tools")
    if required and not names:
        raise invalid("tool_choice", "requires a call, but there are no tools")


def check_past_calls(chat: pb.Chat) -> None:
    values = 0
    for call in (call for message in chat.messages for call in message.tool_calls):
        values += 8 + sum(map(call.arguments.count, ",[{"))
        if values > _MAX_CALL_VALUES:
            problem = f"may have {_MAX_CALL_VALUES} commas and brackets in all their tool calls"
            raise invalid("messages", problem)


def parameters_of(tool: pb.Tool, index: int) -> dict[str, Any]:
    field = parameters_field(index)
    schema = read_object(tool.parameters or "{}", field) or {"type": "object", "properties": {}}
    if schema.get("type", "object") != "object":
        raise invalid(field, 'must have "type": "object"')
    return schema


def definitions(chat: pb.Chat) -> list[dict[str, Any]]:
    functions = (
        {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool, i)}
        for i, tool in enumerate(offered(chat))
    )
    return [{"type": "function", "function": function} for function in functions]
