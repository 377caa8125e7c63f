"""A conversation as templates take it, and ways to reshape it for strict templates."""

from typing import Any

from tokenloom import TokenloomError
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.internal.rpc.transport import MAX_MESSAGES
from tokenloom.v1.generate_pb2 import Chat, ChatMessage, ToolCall
from tokenloom_worker.text.chat.templating.templates import Turn
from tokenloom_worker.text.json_text import read_json, read_object

_ROLES = ("system", "developer", "user", "assistant", "tool")


def check_message_count(chat: Chat) -> None:
    if not 0 < (count := len(chat.messages)) <= MAX_MESSAGES:
        raise invalid("messages", f"must have 1 to {MAX_MESSAGES} entries, not {count}")


def template_kwargs(chat: Chat) -> dict[str, Any]:
    return read_object(chat.chat_template_kwargs or "{}", "chat_template_kwargs")


def to_turn(message: ChatMessage, field: str) -> Turn:
    if message.role not in _ROLES:
        problem = f"must be one of {', '.join(_ROLES)}, not {quoted(message.role)}"
        raise invalid(f"{field}.role", problem)
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{field}.tool_calls", "belong in an assistant's turn")
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call) for call in message.tool_calls],
        "reasoning_content": message.reasoning,
    }
    turn = {"role": message.role, "content": message.content}
    return turn | {key: value for key, value in optional.items() if value}


def _call(call: ToolCall) -> Turn:
    try:
        arguments = read_json(call.arguments or "{}", "arguments")
    except TokenloomError:  # agents send a broken call back, with the error as its result
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def fold_system(turns: list[Turn]) -> list[Turn]:
    """Moves all system text to the start of the first user turn."""
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    rest = [turn for turn in turns if turn["role"] != "system"]
    if not system:
        return rest
    for index, turn in enumerate(rest):
        if turn["role"] == "user":
            rest[index] = turn | {"content": "\n\n".join([*system, turn["content"]])}
            return rest
    return [{"role": "user", "content": "\n\n".join(system)}, *rest]


def join_repeats(turns: list[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    texts: list[list[str]] = []
    for turn in turns:
        repeat = joined and joined[-1]["role"] == turn["role"] != "tool"
        if repeat and "tool_calls" not in joined[-1]:
            joined[-1] |= turn
            texts[-1].append(turn["content"])
        else:
            joined.append(dict(turn))
            texts.append([turn["content"]])
    return [turn | {"content": "\n\n".join(own)} for turn, own in zip(joined, texts, strict=True)]


def merge_system(turns: list[Turn]) -> list[Turn]:
    """Moves all system text into one first turn."""
    system = [turn["content"] for turn in turns if turn["role"] == "system"]
    first = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    return first + [turn for turn in turns if turn["role"] != "system"]


def fill_gaps(turns: list[Turn]) -> list[Turn]:
    """Adds a user turn before a greeting, and an assistant turn between a result and the user."""
    greets = turns[0]["role"] == "assistant" and any(turn["role"] == "user" for turn in turns)
    filled = [{"role": "user", "content": "Hello."}] if greets else []
    for turn in turns:
        if turn["role"] == "user" and filled and filled[-1]["role"] == "tool":
            filled.append({"role": "assistant", "content": "OK."})
        filled.append(turn)
    return filled
