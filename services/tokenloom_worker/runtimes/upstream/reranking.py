"""Answers Score through the upstream's /rerank, which has Jina's shape."""

from tokenloom.v1.embed_pb2 import ScoreRequest, ScoreResponse, Scores
from tokenloom_worker.host.checks.score_limits import check_request
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import VLLM, Engine, Json
from tokenloom_worker.runtimes.upstream.errors import broken, unsupported
from tokenloom_worker.runtimes.upstream.translation.replies import Ranking


async def rerank(
    request: ScoreRequest, connection: Connection, upstream: Upstream
) -> ScoreResponse:
    check_request(request, upstream.info)
    if len(set(request.queries)) > 1:
        raise unsupported("queries", "it takes one query at a time")
    count = len(request.texts)
    body = {"model": upstream.listed.id, "query": request.queries[0], "top_n": count}
    body |= {"documents": list(request.texts)} | _further_fields(request, upstream.engine)
    reply = await connection.call(Ranking, "rerank", body)
    scores = {result.index: result.relevance_score for result in reply.results}
    if scores.keys() != set(range(count)):
        raise broken(f"{connection.name} did not give one score for each of {count} documents")
    return ScoreResponse(
        scores=[Scores(values=[scores[index]]) for index in range(count)],
        prompt_tokens=reply.usage.prompt_tokens or reply.usage.total_tokens,
        model=upstream.info.names[0],
    )


def _further_fields(request: ScoreRequest, engine: Engine) -> Json:
    """A server that cannot be told to truncate refuses a document that is too long."""
    refused = ["max_text_tokens", "max_chunks", "instruction"]
    refused += [] if engine is VLLM else ["raw", "keep_end", "max_tokens"]
    for field, _ in request.ListFields():
        if field.name in refused:
            raise unsupported(field.name)
    fields: Json = {"use_activation": False} if request.raw else {}
    if request.truncate and engine is VLLM:
        fields["truncate_prompt_tokens"] = request.max_tokens or -1
        fields["truncation_side"] = "left" if request.keep_end else "right"
    return fields
