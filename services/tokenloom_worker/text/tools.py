"""Tools as a model is shown them: through its template, or else described in the prompt."""

import hashlib
import re
from typing import Any

from tokenloom._rpc.failures import invalid, quoted
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.text.json_text import read_object, write_json
from tokenloom_worker.text.templates import Turn

MAX_TOOLS = 256
MAX_TOOL_BYTES = 2**20  # of all tools together
NAME = r"[A-Za-z0-9_.:/-]{1,128}"

_INSTRUCTIONS = """You can use these tools:
<tools>
{tools}
</tools>
To use one, write its name and its arguments like this, and wait for the result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def offered(chat: pb.Chat) -> list[pb.Tool]:
    """The tools that the model is shown."""
    return [] if chat.tool_choice == pb.TOOL_CHOICE_NONE else list(chat.tools)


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


def parameters_of(tool: pb.Tool, index: int) -> dict[str, Any]:
    field = f"tools[{index}].parameters"
    schema = read_object(tool.parameters or "{}", field) or {"type": "object", "properties": {}}
    if schema.get("type", "object") != "object":
        raise invalid(field, 'must have "type": "object"')
    return schema


def definitions(chat: pb.Chat) -> list[dict[str, Any]]:
    """In the shape that templates expect."""
    functions = (
        {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool, i)}
        for i, tool in enumerate(offered(chat))
    )
    return [{"type": "function", "function": function} for function in functions]


def as_plain_text(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """For a template that knows nothing of tools. Calls are written as Hermes writes them."""
    plain: list[Turn] = []
    for previous, turn in zip([{}, *turns], turns, strict=False):
        calls = (write_json(call["function"]) for call in turn.get("tool_calls", ()))
        texts = [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        if turn["role"] == "tool":
            earlier = plain.pop()["content"] if previous.get("role") == "tool" else ""
            texts = [earlier, f"<tool_response>\n{turn['content']}\n</tool_response>"]
            turn = {"role": "user"}
        kept = {key: value for key, value in turn.items() if key != "tool_calls"}
        plain.append(kept | {"content": "\n".join(filter(None, texts))})
    if not tools:
        return plain
    text = _INSTRUCTIONS.format(tools="\n".join(write_json(tool["function"]) for tool in tools))
    if plain[0]["role"] == "system":
        text = f"{plain.pop(0)['content']}\n\n{text}"
    return [{"role": "system", "content": text}, *plain]


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def short(id_: str) -> str:
        return (
            id_ if re.fullmatch(r"[^\W_]{9}", id_) else hashlib.sha256(id_.encode()).hexdigest()[:9]
        )

    def changed(turn: Turn) -> Turn:
        if "tool_calls" in turn:
            return {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
        return (
            {"tool_call_id": short(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else {}
        )

    return [turn | changed(turn) for turn in turns]


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Llama 3's templates take no more. Each call is then followed by its own result."""
    remaining, split = list(turns), []
    while remaining:
        if len(calls := (turn := remaining.pop(0)).get("tool_calls", ())) < 2:
            split.append(turn)
            continue
        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.pop(0))
        by_id = {result.get("tool_call_id"): result for result in results}
        for call in calls:
            split.append(turn | {"tool_calls": [call]})
            split += [by_id.pop(call["id"])] if call["id"] in by_id else []
        placed = set(map(id, split))
        split += [result for result in results if id(result) not in placed]
    return split
