"""A ScoreResponse in each API's JSON."""

from collections.abc import Iterable

from tokenloom import TokenloomError
from tokenloom.v1.embed_pb2 import ScoreResponse
from tokenloom_gateway.dialects.openai import replies as openai
from tokenloom_gateway.dialects.scoring import shapes
from tokenloom_gateway.dialects.scoring.requests import RerankBody, ScoringBody, TeiRerankBody
from tokenloom_gateway.limits.json_output import LongList
from tokenloom_gateway.request_state import RequestState

_DOCUMENTS_PER_SEARCH = 100  # Cohere's unit


def error_body(error: TokenloomError) -> shapes.RerankError:
    return {"message": error.message, "error": openai.error_body(error)["error"]}


def reranked(
    response: ScoreResponse, body: RerankBody, state: RequestState, version: str, echoes: bool
) -> shapes.Reranked:
    """`echoes` applies if the body does not say whether to return the documents."""
    echoes = echoes if body.return_documents is None else body.return_documents

    def result(index: int) -> shapes.RerankResult:
        entry = shapes.RerankResult(index=index, relevance_score=response.scores[index].values[0])
        if echoes:
            document = body.documents[index]
            entry["document"] = {"text": document} if isinstance(document, str) else document
        return entry

    return {
        "id": f"rerank-{state.reply_key}",
        "model": body.model or response.model,
        "usage": _usage(response),
        "meta": {
            "api_version": {"version": version},
            "billed_units": {"search_units": -(-len(body.documents) // _DOCUMENTS_PER_SEARCH)},
            "tokens": {"input_tokens": response.prompt_tokens},
            "cached_tokens": response.cached_tokens,
        },
        "results": LongList(lambda: map(result, _best(response, body.top_n)), batch=16),
    }


def ranks(response: ScoreResponse, body: TeiRerankBody) -> Iterable[shapes.Rank]:
    def rank(index: int) -> shapes.Rank:
        entry = shapes.Rank(index=index, score=response.scores[index].values[0])
        if body.return_text:
            entry["text"] = body.texts[index]
        return entry

    return LongList(lambda: map(rank, _best(response, body.top_n)), batch=16)


def pair_scores(
    response: ScoreResponse, body: ScoringBody, state: RequestState
) -> shapes.PairScores:
    data = [
        shapes.PairScore(index=index, object="score", score=scores.values[0])
        for index, scores in enumerate(response.scores)
    ]
    return {**_listed("score", response, body, state), "data": data}


def classifications(
    response: ScoreResponse, body: ScoringBody, state: RequestState
) -> shapes.Classifications:
    def entry(index: int) -> shapes.Classification:
        probs = response.scores[index].values[:]
        label = response.labels[probs.index(max(probs))]
        return {"index": index, "label": label, "probs": probs, "num_classes": len(probs)}

    data = LongList(lambda: map(entry, range(len(response.scores))), batch=16)
    head = _listed("classify", response, body, state)
    return {**head, "labels": response.labels[:], "data": data}


def _best(response: ScoreResponse, top_n: int | None) -> list[int]:
    """Equal scores keep the documents' order."""
    scores = [scores.values[0] for scores in response.scores]
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]


def _listed(
    kind: str, response: ScoreResponse, body: ScoringBody, state: RequestState
) -> shapes.Listed:
    return {
        "id": f"{kind}-{state.reply_key}",
        "object": "list",
        "created": state.created_at,
        "model": body.model or response.model,
        "usage": _usage(response),
    }


def _usage(response: ScoreResponse) -> shapes.ScoringUsage:
    return {"prompt_tokens": response.prompt_tokens, "total_tokens": response.prompt_tokens}
