"""The keyword arguments of a generation. None always means "not given"."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenloom.internal.parameters import Parameters


class Options(Parameters, total=False):
    """Parameters, and what cannot change once a generation has begun."""

    model: str | None  # may be left out when only one is served
    choice_index: int | None  # which of several answers with one seed this is
    priority: int | None  # lower runs first
    cache_salt: str | None  # only equal salts share cached prefixes
    timeout: float | None  # seconds for the whole generation
    request_id: str | None  # names it in logs
    truncate_prompt_tokens: int | None  # keeps the last so many of a longer prompt
    truncation_side: str | None  # where that cuts: "left", or "right" to keep the first
    add_special_tokens: bool | None  # False: a text prompt gets no BOS
    # What the answer must be. At most one of these four.
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None  # Lark or GBNF
    lenient_schema: bool | None  # skips the parts of json_schema that cannot be enforced
    logprobs: int | None  # asks for them, with this many alternatives at each position
    prompt_logprobs: bool | None  # for the prompt's tokens too
    resumable: bool | None  # gives the generation a last_event_id
    last_event_id: str | None  # of a generation with the same arguments, to read on from there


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
