"""The types that replies are built as, and that OpenAPI describes."""

from collections.abc import Iterable
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tokenloom_gateway.dialects.openai.shapes import ErrorDetail


class RerankError(TypedDict):
    message: str  # where Cohere has it
    error: ErrorDetail


class ScoringUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class RerankMeta(TypedDict):
    api_version: dict[Literal["version"], str]
    billed_units: dict[Literal["search_units"], int]
    tokens: dict[Literal["input_tokens"], int]
    cached_tokens: int


class Reranked(TypedDict):
    id: str
    model: str
    results: Iterable[RerankResult]
    usage: ScoringUsage  # Jina's and vLLM's
    meta: RerankMeta  # Cohere's


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class Listed(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: ScoringUsage


class PairScore(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class PairScores(Listed):
    data: Iterable[PairScore]


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(Listed):
    labels: list[str]  # of each entry's `probs`
    data: Iterable[Classification]
