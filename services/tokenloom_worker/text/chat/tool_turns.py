"""Reshapes the calls and results in a conversation, for templates that cannot print them as is."""

import hashlib
import re
from collections import deque
from itertools import groupby
from typing import Any

from tokenloom.internal.rpc.failures import invalid
from tokenloom.internal.rpc.transport import MAX_MESSAGES
from tokenloom_worker.text.chat.templating.templates import Turn
from tokenloom_worker.text.formats.syntax import CallSyntax
from tokenloom_worker.text.json_text import write_json

_INSTRUCTIONS = """You can use these tools:
<tools>
{tools}
</tools>
To use one, write its name and its arguments like this, and wait for the result:
{example}"""


def calls_as_text(turns: list[Turn], syntax: CallSyntax | None) -> list[Turn]:
    """Without a syntax, calls are written as Hermes writes them."""
    plain = []
    for turn in turns:
        if given := turn.get("tool_calls"):
            calls = [(call["function"]["name"], call["function"]["arguments"]) for call in given]
            texts = turn["content"], syntax.write(calls) if syntax else _as_hermes(given)
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn["content"] = ("" if syntax else "\n").join(filter(None, texts))
        plain.append(turn)
    return plain


def _as_hermes(calls: list[Turn]) -> str:
    return "\n".join(f"<tool_call>\n{write_json(call['function'])}\n</tool_call>" for call in calls)


def results_as_text(turns: list[Turn]) -> list[Turn]:
    """Each run of results becomes a user's turn."""
    plain: list[Turn] = []
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            texts = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            plain.append({"role": "user", "content": "\n".join(texts)})
        else:
            plain += run
    return plain


def with_instructions(
    turns: list[Turn], tools: list[dict[str, Any]], syntax: CallSyntax | None
) -> list[Turn]:
    """Lists the tools in the system turn, with an example of a call."""
    if not tools:
        return turns
    call: Turn = {"name": "the tool's name", "arguments": {"an argument": "its value"}}
    example = [("tool_name", {"argument_name": "its value"})]
    text = _INSTRUCTIONS.format(
        tools="\n".join(write_json(tool["function"]) for tool in tools),
        example=syntax.write(example) if syntax else _as_hermes([{"function": call}]),
    )
    if turns[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *turns]
    return [{"role": turns[0]["role"], "content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates take only ids of nine letters and digits."""
    changed = [dict(turn) for turn in turns]
    for turn in changed:
        if "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": _short(call["id"])} for call in turn["tool_calls"]]
        elif turn["role"] == "tool":
            turn["tool_call_id"] = _short(turn.get("tool_call_id", ""))
    return changed


def _short(id_: str) -> str:
    return id_ if re.fullmatch(r"[^\W_]{9}", id_) else hashlib.sha256(id_.encode()).hexdigest()[:9]


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Llama 3's templates take one call in a turn. Each call is followed by its own result.

    The turn's text and reasoning stay with its first call.
    """
    remaining, split = deque(turns), []
    while remaining:
        if len(calls := (turn := remaining.popleft()).get("tool_calls", ())) < 2:
            split.append(turn)
            continue
        results, placed = [], set()
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        by_id = {result.get("tool_call_id"): result for result in results}
        for call in calls:
            split.append(turn | {"tool_calls": [call]})
            turn = {"role": turn["role"], "content": ""}
            if result := by_id.pop(call["id"], None):
                split.append(result)
                placed.add(id(result))
        split += [result for result in results if id(result) not in placed]
    if len(split) > 2 * MAX_MESSAGES:  # some templates take time quadratic in the turns
        problem = f"may make {2 * MAX_MESSAGES} turns, where each of this model's calls is one"
        raise invalid("messages", problem)
    return split
