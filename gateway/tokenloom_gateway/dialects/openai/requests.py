"""The bodies of chat completions and completions."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PlainValidator, WrapValidator, model_validator

from tokenloom import ChatOptions
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom_gateway.dialects.common.images.content import Conversation, Picture, pictures_in
from tokenloom_gateway.dialects.common.requests.fields import (
    ALL_TOKENS,
    FIRST_ERROR,
    Integer,
    Json,
    Number,
    SamplingBody,
    Texts,
    also,
    present,
)
from tokenloom_gateway.dialects.common.requests.grammar import Grammar
from tokenloom_gateway.dialects.openai.messages import Messages
from tokenloom_gateway.dialects.openai.reasoning import ReasoningFields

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
Schema = Json | str  # vLLM's clients send it as text too


class StreamOptions(BaseModel, frozen=True):  # or each request would copy the default
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(BaseModel):
    name: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    value: Schema | None = None  # TGI's, for any type but text
    json_schema: NamedSchema | None = None
    # Where Responses and llama.cpp have what json_schema holds.
    name: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if self.value is not None:
            return self
        if self.type in ("json", "regex"):
            raise ValueError(f"of type {self.type} must have a value")
        if self.type == "json_schema" and not self.json_schema and self.schema_ is None:
            raise ValueError('of type json_schema must have "json_schema": {"schema": ...}')
        return self

    def options(self) -> ChatOptions:
        if self.type == "text":
            return {}
        if self.value is not None:
            return Grammar(type=self.type, value=self.value).options()
        given = self.json_schema or self
        if given.schema_ is None:
            return {"json_schema": {"type": "object"}}
        return {"json_schema": given.schema_, "lenient_schema": not (given.strict or self.strict)}


class StructuredOutputs(BaseModel, extra="forbid"):
    """vLLM's spelling."""

    json_schema: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _up_to_an_unknown_field(cls, fields: Any) -> Any:
        """Each unknown field is an error of its own, and one is enough."""
        enough = len(cls.model_fields) + 1
        return dict(islice(fields.items(), enough)) if isinstance(fields, dict) else fields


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


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    name: str


class NamedToolChoice(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(ReasoningFields, GenerationBody, Conversation):
    FIELD_NAMES = {  # noqa: RUF012 (a ClassVar of the base)
        "tools[].name": "tools[].function.name",
        "tools[].parameters": "tools[].function.parameters",
    }

    messages: Messages | str = Field(description="Turns, or as in FastChat a finished prompt.")
    tools: Annotated[list[FunctionTool], FIRST_ERROR] | None = None
    """Functions that the model may call."""
    tool_choice: NamedToolChoice | str | None = Field(
        None, description="auto, none or required; or a tool, which TGI's clients give by name."
    )
    parallel_tool_calls: bool | None = None
    """False allows only one call in an answer."""
    logprobs: bool = False
    """Gives each token's log-probability."""
    top_logprobs: Integer | None = None
    """Alternatives for each token, up to 20. Needs `logprobs`."""
    chat_template_kwargs: Json | None = None
    """Further variables for the chat template."""
    continue_final_message: bool = False
    """Continues the last message, which is the assistant's."""
    add_generation_prompt: bool | None = None
    """Must be the opposite of `continue_final_message`."""

    def field_names(self) -> Mapping[str, str]:
        told = {} if self.top_logprobs is None else {"logprobs": "top_logprobs"}
        return {**super().field_names(), **told, **self.reasoning_names()}

    @property
    def is_templated(self) -> bool:
        return not isinstance(self.messages, str)

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from self.overruled()
        if not self.is_templated:
            yield from self.reasoning_names().values()
        elif self.add_special_tokens:  # a template writes its own
            yield "add_special_tokens"

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    def pictures(self) -> Iterator[tuple[str, Picture]]:
        for index, message in enumerate(self.messages if isinstance(self.messages, list) else ()):
            yield from pictures_in(message.content, f"messages[{index}].content", message.role)

    def turns(self) -> list[Json] | str:
        if isinstance(self.messages, str):
            return self.messages
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{index}].content", "must be a string, or a list of parts")
        return [message.turn() for message in self.messages]

    def options(self) -> ChatOptions:
        if self.add_generation_prompt == self.continue_final_message:
            problem = "must be false with continue_final_message, and true without it"
            raise invalid("add_generation_prompt", problem, Reason.UNSUPPORTED_PARAMETER)
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", 'needs "logprobs": true')
        own = self._given(
            *("tools", "tool_choice", "parallel_tool_calls"),
            *("chat_template_kwargs", "continue_final_message"),
        )
        if isinstance(self.messages, str):
            for name in filter(own.get, own):
                raise invalid(name, "needs messages to be a list")
            own = {}
        else:
            own |= self.reasoning_options(self.chat_template_kwargs)
        names = {tool.function.name for tool in self.tools or ()} - {"auto", "none", "required"}
        if isinstance(self.tool_choice, str) and self.tool_choice in names:
            own["tool_choice"] = {"name": self.tool_choice}
        top = (self.top_logprobs or 0) if self.logprobs else None
        return super().options() | own | present(logprobs=top)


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
