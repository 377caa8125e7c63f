"""The fields that ask for an answer in a format."""

from itertools import islice
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from tokenloom import ChatOptions
from tokenloom_gateway.dialects.common.requests.fields import (
    Json,
    Texts,
)
from tokenloom_gateway.dialects.common.requests.grammar import Grammar

Schema = Json | str  # vLLM's clients send it as text too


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
