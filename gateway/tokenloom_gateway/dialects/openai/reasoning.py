"""The many ways in which a chat's body asks for reasoning. All are hints."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from tokenloom import ChatOptions
from tokenloom.internal.thinking import SWITCH_FIELD, SWITCHED_ON
from tokenloom_gateway.dialects.common.requests.fields import Integer, Json, also, present

_OFF = "none"
_MAX_BUDGET = 2**32 - 1


class ThinkingSetting(BaseModel):
    """As Anthropic, DeepSeek and GLM spell it."""

    type: str | None = None
    budget_tokens: Integer | None = None


class ReasoningSetting(BaseModel):
    """As OpenRouter and Ollama spell it."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Integer | None = None
    exclude: bool | None = None


def _as_thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


def _as_reasoning(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    return {"effort": value} if isinstance(value, str) else {"enabled": bool(value)}


_Thinking = Annotated[ThinkingSetting, BeforeValidator(_as_thinking, ThinkingSetting | bool)]
_Reasoning = Annotated[
    ReasoningSetting, BeforeValidator(_as_reasoning, ReasoningSetting | bool | str)
]


class ReasoningFields(BaseModel):
    """Where two fields ask for different things, the one that `_efforts` lists first wins."""

    reasoning_effort: str | None = None
    """A level that the model knows, such as `low`. `none` turns thinking off."""
    reasoning_budget: Integer | None = also(
        *("reasoning_budget", "reasoning_budget_tokens"),
        *("thinking_budget", "thinking_budget_tokens", "thinking_token_budget"),
    )
    """Ends the reasoning after this many tokens. A negative budget is no limit."""
    reasoning: _Reasoning | None = None
    """OpenRouter's form, with `effort`, `enabled`, `max_tokens` or `exclude`."""
    think: bool | str | None = None
    """Ollama's form: a switch or a level."""
    thinking: _Thinking | None = None
    """Anthropic's form, with `type` and `budget_tokens`."""
    enable_thinking: bool | None = None
    """Turns thinking on or off."""
    include_reasoning: bool = True
    """False leaves the reasoning out of the reply. The model still reasons."""

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not (self.reasoning and self.reasoning.exclude)

    def reasoning_options(self, variables: Json | None) -> ChatOptions:
        """`variables` are the caller's own for the template."""
        effort = next(iter(self._efforts().values()), None)
        budget = next(iter(self._budgets().values()), -1)  # a negative one means no limit
        # To turn thinking on, no level is made up: some templates reject the common ones.
        return present(
            reasoning_effort=None if effort is True else effort,
            reasoning_budget=min(budget, _MAX_BUDGET) if budget >= 0 else None,
            chat_template_kwargs=SWITCHED_ON | (variables or {}) if effort is True else variables,
        )

    def reasoning_names(self) -> dict[str, str]:
        """The mesh's name for each option, and the field that gave it."""
        names = {}
        if efforts := self._efforts():
            field, effort = next(iter(efforts.items()))
            names[SWITCH_FIELD if effort is True else "reasoning_effort"] = field
        if budgets := self._budgets():
            names["reasoning_budget"] = next(iter(budgets))
        return names

    def overruled(self) -> Iterator[str]:
        efforts, budgets = self._efforts(), self._budgets()
        effort, budget = next(iter(efforts.values()), None), next(iter(budgets.values()), None)
        for name, value in efforts.items():
            if value != effort and not (value is True and effort != _OFF):
                yield name
        yield from (name for name, value in budgets.items() if value != budget)

    def _efforts(self) -> dict[str, str | bool]:
        """By field: a level, or True for "on, at the model's own level"."""
        kind = self.thinking.type if self.thinking else None
        given = {
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": self.reasoning.effort if self.reasoning else None,
            "think": self.think,
            "reasoning.enabled": self.reasoning.enabled if self.reasoning else None,
            "thinking": kind != "disabled" if kind else None,
            "enable_thinking": self.enable_thinking,
        }
        return {name: value or _OFF for name, value in given.items() if value not in (None, "")}

    def _budgets(self) -> dict[str, int]:
        given = {
            "reasoning_budget": self.reasoning_budget,
            "reasoning.max_tokens": self.reasoning.max_tokens if self.reasoning else None,
            "thinking.budget_tokens": self.thinking.budget_tokens if self.thinking else None,
        }
        return {name: value for name, value in given.items() if value is not None}
