"""The body of a completion, and the fields that it shares with a chat completion."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PlainValidator, WrapValidator

from tokenloom import ChatOptions
from tokenloom.internal.rpc.failures import invalid
from tokenloom_gateway.dialects.common.requests.fields import (
    ALL_TOKENS,
    FIRST_ERROR,
    Integer,
    Number,
    SamplingBody,
    Texts,
    also,
    present,
)
from tokenloom_gateway.dialects.openai.formats import ResponseFormat, Schema, StructuredOutputs

MAX_CHOICES = 128

# llama.cpp's and SGLang's names, and ours. They are no aliases, because clients that serve
# several engines send both names with different values. Ours then wins.
_ENGINE_NAMES = {
    "n_predict": "max_tokens",
    "no_stop_trim": "include_stop_text",
    "repeat_penalty": "repetition_penalty",
}


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def as_prompts(prompt: Any) -> list[str | list[int]]:
    if isinstance(prompt, str) or _is_ids(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(isinstance(item, str) or _is_ids(item) for item in prompt):
        return prompt
    raise ValueError("must be a string, a list of token ids, or a list of either")


def _as_ids(ids: Any, validate: Callable[[Any], Any]) -> Any:
    return ids if _is_ids(ids) else validate(ids)


# These check token ids in Python. pydantic would copy them all, in one call that holds the GIL.
SpeltPrompts = str | list[int] | list[str | list[int]]
Prompts = Annotated[list[str | list[int]], PlainValidator(as_prompts, SpeltPrompts)]
Ids = Annotated[list[Integer], FIRST_ERROR, WrapValidator(_as_ids)]


class StreamOptions(BaseModel, frozen=True):  # or each request would copy the default
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


_FORMAT_FIELDS = tuple(StructuredOutputs.model_fields)


class GenerationBody(SamplingBody):
    stream_options: StreamOptions = StreamOptions()
    """Takes `include_usage`. With `continuous_usage_stats` too, every chunk has the counts."""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES, strict=True)] = Field(
        1, validation_alias=AliasChoices("n", "n_cmpl")
    )
    """Choices. They share their prefill on a worker, and `usage` counts the prompt once."""
    max_completion_tokens: Integer | None = None
    """Wins over `max_tokens`."""
    response_format: ResponseFormat | None = None
    """Of type `text`, `json_object` or `json_schema`."""
    structured_outputs: StructuredOutputs | None = None
    """vLLM's form, with one of `json`, `regex`, `choice` and `grammar`."""
    json_schema: Schema | None = also("json_schema", "guided_json")
    """The answer fits this schema."""
    regex: str | None = also("regex", "guided_regex")
    """The answer matches this regular expression."""
    choice: Texts | None = also("choice", "guided_choice")
    """The answer is one of these texts."""
    grammar: str | None = also("grammar", "guided_grammar", "ebnf")
    """The answer follows this Lark or GBNF grammar."""
    add_special_tokens: bool | None = None
    """False leaves the BOS out of a raw prompt. In a chat, the template decides."""
    return_token_ids: bool = False
    """Adds `prompt_token_ids` and `token_ids` to the reply, as in vLLM."""
    n_predict: Integer | None = None
    """llama.cpp's `max_tokens`. -1 is no limit."""
    no_stop_trim: bool | None = None
    """SGLang's `include_stop_text`."""
    repeat_penalty: Number | None = None
    """llama.cpp's `repetition_penalty`. It counts every token, despite `repeat_last_n`."""

    @property
    def wants_logprobs(self) -> bool:
        raise NotImplementedError

    @property
    def streams_usage(self) -> bool:
        given = self.stream_options
        return bool(self.stream and given.include_usage and given.continuous_usage_stats)

    def ignored(self) -> Iterator[str]:
        if self.stream_options.continuous_usage_stats and not self.streams_usage:
            yield "stream_options.continuous_usage_stats"
        for theirs, ours in _ENGINE_NAMES.items():
            winner = self._under_our_name(ours)
            if winner is not None and getattr(self, theirs) not in (None, winner):
                yield theirs

    def options(self) -> ChatOptions:
        formats = {
            "response_format": self.response_format.options() if self.response_format else {},
            "structured_outputs": present(**dict(self.structured_outputs or ())),
            **{name: present(**{name: getattr(self, name)}) for name in _FORMAT_FIELDS},
        }
        if len(given := [name for name, options in formats.items() if options]) > 1:
            raise invalid(given[1], f"cannot be combined with {given[0]}")
        renamed = {ours: getattr(self, theirs) for ours, theirs in self._engine_names().items()}
        if renamed.get("max_tokens") in (-1, 0):  # llama.cpp's "no limit", and a client's "unset"
            renamed["max_tokens"] = ALL_TOKENS if self.n_predict else None
        options = super().options() | present(**renamed)
        options |= present(
            max_tokens=self.max_completion_tokens, add_special_tokens=self.add_special_tokens
        )
        return options | formats[given[0]] if given else options

    def field_names(self) -> Mapping[str, str]:
        names = {**self.FIELD_NAMES, **self._engine_names()}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        if self.response_format and self.response_format.type != "text":
            names["json_schema"] = names["regex"] = "response_format"
        return names

    def _under_our_name(self, option: str) -> Any:
        """What the caller gave, and never a default."""
        if option == "max_tokens" and self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return getattr(self, option) if option in self.model_fields_set else None

    def _engine_names(self) -> dict[str, str]:
        """For each option that was given only under an engine's name, that name."""
        return {
            ours: theirs
            for theirs, ours in _ENGINE_NAMES.items()
            if getattr(self, theirs) is not None and self._under_our_name(ours) is None
        }


class CompletionBody(GenerationBody):
    prompt: Prompts
    """A string, token ids, or a list of either."""
    max_tokens: Integer | None = 16
    """The default is OpenAI's. 0 only reads the prompt."""
    echo: bool = False
    """Repeats the prompt, or what truncation kept of it. With `logprobs`, scores the prompt."""
    logprobs: Integer | Literal[False] | None = None
    """Gives each token's log-probability, and this many alternatives, up to 20."""

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs is not False

    def options(self) -> ChatOptions:
        if not self.wants_logprobs:
            return super().options()
        return super().options() | present(logprobs=self.logprobs, prompt_logprobs=self.echo)

    def field_names(self) -> Mapping[str, str]:
        return {**super().field_names(), "prompt_logprobs": "echo"}
