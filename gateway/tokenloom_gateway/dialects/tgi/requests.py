"""The body of TGI's generating routes. As there, unknown fields are ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from tokenloom import ChatOptions
from tokenloom.internal.rpc.failures import invalid
from tokenloom_gateway.dialects.common.requests.fields import Integer, Number, Texts, present
from tokenloom_gateway.dialects.common.requests.grammar import Grammar

MAX_BEST_OF = 16
FIELD_NAMES = {
    "json_schema": "grammar",
    "logprobs": "top_n_tokens",
    "max_tokens": "max_new_tokens",
    "prompt": "inputs",
    "prompt_logprobs": "decoder_input_details",
    "regex": "grammar",
    "truncate_prompt_tokens": "truncate",
}


class GenerateParameters(BaseModel):
    max_new_tokens: Annotated[int, Field(ge=1, strict=True)] | None = None
    """The longest answer."""
    do_sample: bool = False
    """Sampling is also on if `temperature`, `top_k`, `top_p` or `typical_p` is not neutral."""
    # TGI's own defaults, not the checkpoint's.
    temperature: Number = 1
    top_k: Integer = 0
    top_p: Number = 1
    typical_p: Number = 1
    repetition_penalty: Number = 1
    frequency_penalty: Number = 0
    stop: Texts | None = None
    """Texts that end the answer. The answer keeps the text that ended it."""
    stop_sequences: Texts | None = None
    """Another name for `stop`."""
    truncate: Integer | None = None
    """Cuts a longer prompt to its BOS and its end."""
    seed: Integer | None = None
    return_full_text: bool | None = None
    """Puts the prompt before the answer."""
    details: bool = False
    """Adds the tokens and the finish reason."""
    decoder_input_details: bool = False
    """Adds the prompt's tokens. It cannot be streamed."""
    top_n_tokens: Integer = 0
    """Alternatives for each token, up to 20."""
    best_of: Annotated[int, Field(ge=1, le=MAX_BEST_OF, strict=True)] = 1
    """Gives the likeliest of this many samples. It cannot be streamed."""
    grammar: Grammar | None = None
    """A JSON schema or a regular expression that the answer must fit."""
    adapter_id: str | None = None
    """A served adapter's name."""
    watermark: Literal[False] = False
    """True is refused."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def samples(self) -> bool:
        tuned = (self.temperature, self.top_p, self.typical_p) != (1, 1, 1) or self.top_k > 0
        return self.temperature != 0 and (self.do_sample or tuned)


class GenerateBody(BaseModel):
    inputs: Annotated[str, Field(min_length=1)]
    """The raw prompt."""
    parameters: GenerateParameters = GenerateParameters(do_sample=True)
    stream: bool = Field(False, description="Read by POST / alone.")

    def options(self, model: str | None, stream: bool) -> ChatOptions:
        given = self.parameters
        if stream and (given.decoder_input_details or given.best_of > 1):
            name = "decoder_input_details" if given.decoder_input_details else "best_of"
            raise invalid(name, "cannot be streamed")
        if given.best_of > 1 and not given.samples:
            raise invalid("best_of", "needs sampling: set do_sample")
        alike = {"top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty", "seed"}
        options = present(
            **given.model_dump(include=alike),
            model=given.adapter_id or model,
            temperature=given.temperature if given.samples else 0,
            min_p=0,
            presence_penalty=0,
            max_tokens=given.max_new_tokens,
            stop=given.stop or given.stop_sequences,
            include_stop_text=True,
            truncate_prompt_tokens=given.truncate,
            logprobs=given.top_n_tokens,
            prompt_logprobs=given.decoder_input_details,
        )
        return options | given.grammar.options() if given.grammar else options
