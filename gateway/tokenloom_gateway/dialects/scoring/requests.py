"""The bodies, each of which becomes a ScoreRequest."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PlainValidator

from tokenloom.internal.rpc.failures import invalid
from tokenloom.internal.rpc.transport import MAX_EMBED_INPUTS
from tokenloom.v1.embed_pb2 import ScoreRequest
from tokenloom_gateway.dialects.common.requests.fields import (
    ALL_TOKENS,
    Integer,
    Json,
    Number,
    Texts,
    TokensToKeep,
    also,
    at_most,
)

_MAX_RANK_FIELDS = 64


def _as_documents(given: Any) -> list[str | Json]:
    documents = [given] if isinstance(given, str) else given
    if not (isinstance(documents, list) and all(isinstance(d, str | dict) for d in documents)):
        raise ValueError("must be a list of strings or of objects")
    return documents


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


_LIMITED = at_most(MAX_EMBED_INPUTS)
_Inputs = Annotated[Texts, _LIMITED]
_Count = Annotated[Integer, Field(ge=0, le=ALL_TOKENS)]  # to vLLM, 0 means no limit
_Side = Annotated[Literal["left", "right"], BeforeValidator(_lower)]  # TEI's may have a capital


class ScoringBody(BaseModel):
    """The fields that vLLM's routes share, with TEI's names for the same things."""

    # The worker's name for the queries and for the texts, and this body's.
    NAMES: ClassVar[dict[str, str]]

    model: str | None = None
    """Optional while only one served model can do the job."""
    truncate: bool = False
    """Whether an input that is too long is cut, or else refused."""
    truncate_prompt_tokens: TokensToKeep | None = None
    """Cuts a longer input to this many tokens. -1 keeps as many as fit."""
    truncation_side: _Side | None = also("truncation_side", "truncation_direction")
    """`left` cuts the start of an input, and not its end."""
    use_activation: bool = True
    """False gives logits."""
    raw_scores: bool = False
    """True gives logits."""
    timeout: Number | None = None
    """Seconds after which the request fails."""

    def request(self) -> ScoreRequest:
        raise NotImplementedError

    def field_names(self, given: frozenset[str]) -> dict[str, str]:
        """In the spelling that the caller has used."""
        names = self.NAMES | {
            "max_tokens": "truncate_prompt_tokens",
            "max_text_tokens": "max_tokens_per_doc",
            "max_chunks": "max_chunks_per_doc",
            "keep_end": "truncation_side",
            "raw": "raw_scores" if self.raw_scores else "use_activation",
        }
        for theirs, ours in list(names.items()):
            field = type(self).model_fields.get(ours)
            spellings = getattr(field and field.validation_alias, "choices", ())
            names[theirs] = spelt = next((name for name in spellings if name in given), ours)
            names[f"{theirs}[]"] = f"{spelt}[]"
        return names

    def _request(self, queries: Sequence[str], texts: Sequence[str]) -> ScoreRequest:
        keep = self.truncate_prompt_tokens or None
        return ScoreRequest(
            model=self.model or "",
            queries=queries,
            texts=texts,
            truncate=self.truncate or keep is not None,
            max_tokens=max(keep, 0) if keep is not None and keep < ALL_TOKENS else None,
            keep_end=self.truncation_side == "left",
            raw=self.raw_scores or not self.use_activation,
        )


class ClassifyBody(ScoringBody):
    NAMES: ClassVar = {"texts": "input"}

    input: _Inputs
    """The texts to classify."""

    def request(self) -> ScoreRequest:
        return self._request([], self.input)


class _PairsBody(ScoringBody):
    instruction: str | None = also("instruction", "instruct")
    """Replaces the checkpoint's default prompt."""
    max_tokens_per_doc: _Count | None = None
    """Reads at most this many tokens of each document."""
    max_chunks_per_doc: _Count | None = None
    """Splits a long document into at most this many chunks, and takes the best score."""

    def _request(self, queries: Sequence[str], texts: Sequence[str]) -> ScoreRequest:
        request = super()._request(queries, texts)
        request.MergeFrom(
            ScoreRequest(
                instruction=self.instruction,
                max_text_tokens=self.max_tokens_per_doc or None,
                max_chunks=self.max_chunks_per_doc or None,
            )
        )
        return request


class ScoreBody(_PairsBody):
    NAMES: ClassVar = {"queries": "queries", "texts": "documents"}

    queries: _Inputs = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    """One query, or one for each document."""
    documents: _Inputs = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )
    """The texts to score."""

    def request(self) -> ScoreRequest:
        if not self.queries:  # the worker would classify
            raise invalid("queries", "must not be empty")
        return self._request(self.queries, self.documents)


class RerankBody(_PairsBody):
    """Cohere's and Jina's. Neither refuses a long document."""

    NAMES: ClassVar = {"queries": "query", "texts": "documents"}

    query: str
    """What the documents are ranked for."""
    documents: Annotated[
        list[str | Json], PlainValidator(_as_documents, list[str | Json]), _LIMITED
    ]
    """Strings, or objects with a `text` or with the `rank_fields`."""
    top_n: _Count | None = None
    """Gives only this many of the best results."""
    return_documents: bool | None = None
    """Whether each result repeats its document."""
    rank_fields: Annotated[Texts, at_most(_MAX_RANK_FIELDS)] | None = None
    """The fields of a document that the model reads."""
    truncate: bool = Field(True, validation_alias=AliasChoices("truncate", "truncation"))

    def request(self) -> ScoreRequest:
        fields = list(dict.fromkeys(self.rank_fields or ["text"]))
        texts = [_text_of(one, fields, index) for index, one in enumerate(self.documents)]
        return self._request([self.query], texts)


class TeiRerankBody(_PairsBody):
    NAMES: ClassVar = {"queries": "query", "texts": "texts"}

    query: str
    """What the texts are ranked for."""
    texts: _Inputs
    """TEI's name for the documents."""
    top_n: _Count | None = None
    """Gives only this many of the best results."""
    return_text: bool = False
    """Whether each result repeats its text."""

    def request(self) -> ScoreRequest:
        return self._request([self.query], self.texts)


def _text_of(document: str | Json, fields: list[str], index: int) -> str:
    """One field is its value. Several are lines of "name: value", as Cohere advises."""
    if isinstance(document, str):
        return document
    values = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name in fields
        if (value := document.get(name)) is not None
    }
    if not values:
        wanted = 'a "text", or rank_fields' if fields == ["text"] else "one of the rank_fields"
        raise invalid(f"documents[{index}]", f"needs {wanted}")
    if len(fields) == 1:
        return values[fields[0]]
    return "\n".join(f"{name}: {value}" for name, value in values.items())
