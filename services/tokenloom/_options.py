"""The keyword arguments of a generation. None always means "not given"."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class Parameters(TypedDict, total=False):
    """How tokens are chosen and when to stop. generate.proto gives ranges and defaults."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_text: bool | None


class Options(Parameters, total=False):
    """Parameters, and what cannot change once a generation has begun."""

    model: str | None  # may be left out when only one is served
    choice_index: int | None  # which of several answers with one seed this is
    priority: int | None  # lower runs first
    cache_salt: str | None  # only equal salts share cached prefixes
    timeout: float | None  # seconds for the whole generation
    request_id: str | None  # names it in logs
    truncate_prompt_tokens: int | None  # keeps the last so many of a longer prompt
    # What the answer must be. At most one of these four.
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None  # Lark or GBNF
    logprobs: int | None  # asks for them, with this many alternatives at each position
    prompt_logprobs: bool | None  # for the prompt's tokens too


class ChatOptions(Options, total=False):
    """Options, and those that only a conversation has."""

    # Each has a name, and may have description, parameters and strict. OpenAI's wrapping is fine.
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required" or {"name": ...}
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None  # tokens
