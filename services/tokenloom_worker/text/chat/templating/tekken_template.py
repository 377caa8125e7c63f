"""The prompts that mistral-common builds for a tekken.json, without tokenizing a chat twice.

That library writes its format out as a Jinja template. The template lacks a few of the library's
own steps, which are done here.
"""

import math
import re
import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

from tokenloom import TokenloomError
from tokenloom_worker.text.chat.templating.templates import JinjaTemplate, Turn
from tokenloom_worker.text.chat.turns import merge_system
from tokenloom_worker.text.json_text import read_json, write_json

_FIRST_WITH_SYSTEM_TURNS = 7  # earlier versions also hold results as JSON, and no text beside calls
_FIRST_WITH_SORTED_RESULTS = 11
_MAX_JSON_CHARS = 2**20  # of a result that is parsed: each of its values becomes an object


class TekkenTemplate(JinjaTemplate):
    """`version` is that of the format, as tekken.json gives it."""

    def __init__(self, pretrained: Any, version: int) -> None:
        self._is_early = version < _FIRST_WITH_SYSTEM_TURNS
        self._sorts_results = version >= _FIRST_WITH_SORTED_RESULTS
        controls = (token.content for token in pretrained.added_tokens_decoder.values())
        self._control_pattern = re.compile("|".join(map(re.escape, controls)))
        # Placeholders for where the template refuses an empty value. They are cut out afterwards.
        self._no_text, self._no_turn, self._result = (f"x{secrets.token_hex(8)}" for _ in range(3))
        super().__init__(pretrained)

    def render(self, turns: Sequence[Turn], cue: bool, **variables: Any) -> str:
        turns = list(self._normalised(_with_system_in_place(list(turns))))
        if self._is_early:
            text = self._render_early(turns, cue, variables).replace(f"{self._no_turn}</s>", "")
        else:
            if turns[0]["role"] == "assistant":
                turns.insert(0, {"role": "system", "content": self._no_turn})
            text = super().render(turns, cue, **variables)
            text = text.replace(f"[SYSTEM_PROMPT]{self._no_turn}[/SYSTEM_PROMPT]", "")
        return text.replace(self._no_text, "")

    def _render_early(self, turns: list[Turn], cue: bool, variables: dict[str, Any]) -> str:
        marked, before = [], ""  # the last role but the system's
        for turn in turns:
            if (role := turn["role"]) == "assistant" and not before:
                marked.append({"role": "user", "content": ""})
            elif role == before == "user":  # the template would join them across the system's turn
                marked.append({"role": "assistant", "content": self._no_turn})
            if role == "tool":  # the template would put its JSON in quotes
                marked.append(turn | {"content": self._result})
            elif turn["content"] or role != "system":
                marked.append(turn)
            before = before if role == "system" else role
        first, *rest = super().render(marked, cue, **variables).split(write_json(self._result))
        results = (self._as_json(turn["content"]) for turn in turns if turn["role"] == "tool")
        return first + "".join(map("".join, zip(results, rest, strict=True)))

    def _normalised(self, turns: list[Turn]) -> Iterator[Turn]:
        place_of_call: dict[str, int] = {}
        for role, group in groupby(turns, itemgetter("role")):
            run = list(group)
            if role == "assistant":
                if not self._is_early and _joined(run[1:], "reasoning_content"):
                    # The template joins these itself, and keeps each thought in its place.
                    yield from (turn | {"content": turn["content"] or None} for turn in run)
                else:
                    yield self._answer(run)
                place_of_call = {call["id"]: place for place, call in enumerate(_calls(run))}
            elif role == "user":
                yield {"role": role, "content": _joined(run, "content")}
            elif role == "tool" and self._sorts_results:
                yield from sorted(run, key=lambda t: place_of_call.get(t["tool_call_id"], math.inf))
            else:
                yield from run

    def _answer(self, run: list[Turn]) -> Turn:
        """One turn, from the assistant's turns in a row."""
        text, reasoning = _joined(run, "content"), _joined(run, "reasoning_content")
        if (calls := _calls(run)) and self._is_early:
            text = ""  # mistral-common refuses such a chat, which would stop an agent
        else:
            text = (text if reasoning else text.rstrip(" ")) or self._no_text
        optional = {"reasoning_content": reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": text} | {k: v for k, v in optional.items() if v}

    def _as_json(self, result: str) -> str:
        if len(result) > _MAX_JSON_CHARS:
            return write_json(result)
        try:
            rewritten = write_json(read_json(result or "{}", "content"))
        except TokenloomError:
            return write_json(result)
        # Typed control tokens are escaped by now, but not one that was spelt with JSON's escapes.
        spells_control = "\\" in result and self._control_pattern.search(rewritten)
        return write_json(result) if spells_control else rewritten


def _with_system_in_place(turns: list[Turn]) -> list[Turn]:
    """The format has no system turn after an answer or a result. All then move to the start."""
    roles = pairwise(turn["role"] for turn in turns)
    misplaced = any(role == "system" and before in ("assistant", "tool") for before, role in roles)
    return merge_system(turns) if misplaced else turns


def _calls(run: list[Turn]) -> list[Turn]:
    return [call for turn in run for call in turn.get("tool_calls", ())]


def _joined(run: list[Turn], key: str) -> str:
    return "\n\n".join(filter(None, (turn.get(key) for turn in run)))
