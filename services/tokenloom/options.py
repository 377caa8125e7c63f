"""The keyword arguments of a generation. None always means "not given"."""

from collections.abc import Mapping, Sequence
from typing import TypedDict


class Parameters(TypedDict, total=False):
    """How tokens are chosen and when to stop. generate.proto gives ranges and defaults."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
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
