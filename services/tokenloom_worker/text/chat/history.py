"""The shape in which a template takes earlier reasoning, calls and results."""

from dataclasses import dataclass
from itertools import count

from tokenloom_worker.text.chat.templating.templates import Turn
from tokenloom_worker.text.chat.tool_turns import one_call_a_turn
from tokenloom_worker.text.json_text import write_json


@dataclass(frozen=True, kw_only=True)
class History:
    reasoning_key: str
    prints_calls: bool = False
    prints_results: bool = False
    one_call: bool = False  # in a turn
    named_ids: bool = False  # Kimi's ids are `functions.NAME:0`, and may be all that it prints
    names_results: bool = False
    arguments_as_json: bool = False  # as text, not as an object
    text_apart: bool = False  # text beside calls gets a turn of its own
    no_empty_text: bool = False  # calls are printed only if the content is None
    text_as_reasoning: bool = False  # text beside calls joins the reasoning

    def reshape(self, turns: list[Turn]) -> list[Turn]:
        numbers, reshaped = count(), []
        calls: dict[str, Turn] = {}  # by the id that the caller gave
        for turn in turns:
            if given := turn.get("tool_calls"):
                own = [self._with_id(call, next(numbers)) for call in given]
                calls |= {call["id"]: new for call, new in zip(given, own, strict=True)}
                if self.text_apart and turn["content"]:
                    reshaped.append({"role": "assistant", "content": turn["content"]})
                    turn = turn | {"content": ""}
                turn = turn | {"tool_calls": own}
            elif turn["role"] == "tool" and (call := calls.get(turn.get("tool_call_id", ""))):
                name = {"name": call["function"]["name"]} if self.names_results else {}
                turn = name | turn | {"tool_call_id": call["id"]}
            reshaped.append(turn)
        return one_call_a_turn(reshaped) if self.one_call else reshaped

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """The last step before rendering: other steps expect the usual shape."""
        return [
            self._adapted(dict(turn)) if turn["role"] == "assistant" else turn for turn in turns
        ]

    def _with_id(self, call: Turn, number: int) -> Turn:
        named = f"functions.{call['function']['name']}:{number}"
        return call | {"id": named} if self.named_ids else call

    def _adapted(self, turn: Turn) -> Turn:
        if self.text_as_reasoning and "tool_calls" in turn and turn["content"]:
            said = filter(None, [turn.get("reasoning_content"), turn["content"]])
            turn |= {"reasoning_content": "\n\n".join(said), "content": ""}
        if "reasoning_content" in turn:
            turn[self.reasoning_key] = turn["reasoning_content"]
        if "tool_calls" not in turn:
            return turn
        if self.no_empty_text:
            turn["content"] = turn["content"] or None
        if self.arguments_as_json:
            turn["tool_calls"] = list(map(_with_json_text, turn["tool_calls"]))
        return turn


def _with_json_text(call: Turn) -> Turn:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else write_json(arguments)
    return call | {"function": call["function"] | {"arguments": text}}
