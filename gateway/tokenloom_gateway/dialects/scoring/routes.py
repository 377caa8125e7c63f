"""The routes, as three dialects, since each API words its errors in its own way."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.v1.embed_pb2 import ScoreRequest, ScoreResponse
from tokenloom.v1.model_pb2 import CAPABILITY_CLASSIFY, CAPABILITY_RERANK
from tokenloom_gateway.dialects.common.dialect import Dialect, RouteContext
from tokenloom_gateway.dialects.common.documented import documented
from tokenloom_gateway.dialects.common.models import served_models
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.field_names import naming_fields
from tokenloom_gateway.dialects.openai import replies as openai
from tokenloom_gateway.dialects.openai.shapes import Error as OpenAiError
from tokenloom_gateway.dialects.scoring import replies, shapes
from tokenloom_gateway.dialects.scoring.requests import (
    ClassifyBody,
    RerankBody,
    ScoreBody,
    ScoringBody,
    TeiRerankBody,
)
from tokenloom_gateway.dialects.tgi import replies as tgi
from tokenloom_gateway.dialects.tgi.shapes import Error as TgiError
from tokenloom_gateway.limits.json_output import json_response
from tokenloom_gateway.request_state import state_of

_TAG = "Reranking and classification"
_COHERE_SDK_HEADER = "x-fern-sdk-name"


def _cohere_routes(context: RouteContext) -> APIRouter:
    router = APIRouter(tags=[_TAG])

    @router.post("/v1/rerank", **documented(shapes.Reranked, shapes.RerankError, RerankBody))
    async def rerank(request: Request) -> Response:
        # On this one path, Jina and vLLM return the documents by default, and Cohere does not.
        echoes = _COHERE_SDK_HEADER not in request.headers
        body = await bodies.read(request, RerankBody)
        return await _rerank(request, context.mesh, body, "1", echoes)

    @router.post("/v2/rerank", **documented(shapes.Reranked, shapes.RerankError, RerankBody))
    async def rerank_v2(request: Request) -> Response:
        body = await bodies.read(request, RerankBody)
        return await _rerank(request, context.mesh, body, "2", echoes=False)

    return router


def _tei_routes(context: RouteContext) -> APIRouter:
    router = APIRouter(tags=[_TAG])

    @router.post("/rerank", **documented(list[shapes.Rank], TgiError, TeiRerankBody))
    async def rerank_texts(request: Request) -> Response:
        body = await bodies.read_one_of(
            request, lambda fields: (TeiRerankBody if "texts" in fields else RerankBody, False)
        )
        if isinstance(body, RerankBody):  # vLLM and llama.cpp have Jina's shape here too
            return await _rerank(request, context.mesh, body, "1", echoes=True)
        assert isinstance(body, TeiRerankBody)
        return await json_response(replies.ranks(await _score(request, context.mesh, body), body))

    return router


def _vllm_routes(context: RouteContext) -> APIRouter:
    router = APIRouter(tags=[_TAG])

    @router.post("/score", include_in_schema=False)
    @router.post("/v1/score", **documented(shapes.PairScores, OpenAiError, ScoreBody))
    async def score(request: Request) -> Response:
        body = await bodies.read(request, ScoreBody)
        response = await _score(request, context.mesh, body)
        return await json_response(replies.pair_scores(response, body, state_of(request)))

    @router.post("/classify", **documented(shapes.Classifications, OpenAiError, ClassifyBody))
    async def classify(request: Request) -> Response:
        body = await bodies.read(request, ClassifyBody)
        response = await _score(request, context.mesh, body)
        return await json_response(replies.classifications(response, body, state_of(request)))

    return router


async def _rerank(
    request: Request, mesh: Mesh, body: RerankBody, version: str, echoes: bool
) -> Response:
    response = await _score(request, mesh, body)
    return await json_response(replies.reranked(response, body, state_of(request), version, echoes))


async def _score(request: Request, mesh: Mesh, body: ScoringBody) -> ScoreResponse:
    state = state_of(request)
    with naming_fields(body.field_names(state.given_fields)):
        wanted = await bodies.build(request, body.request)
        if not (state.path_model or "model" in state.given_fields):
            body.model = wanted.model = await _only_able(mesh, wanted) or wanted.model
        return await mesh.awaiting(mesh.score, wanted, body.timeout)


async def _only_able(mesh: Mesh, wanted: ScoreRequest) -> str:
    """TEI's clients name no model, and the default one of a mesh is seldom its reranker."""
    needed = CAPABILITY_RERANK if wanted.queries else CAPABILITY_CLASSIFY
    able = [m for m in await served_models(mesh) if needed in m.capabilities]
    bases = [model for model in able if not model.parent]
    is_default = any(wanted.model in model.names for model in able)
    return bases[0].names[0] if len(bases) == 1 and not is_default else ""


def _base_url_hint(path: str) -> str:
    doubled = path.rstrip("/") == "/v1/v2/rerank"
    return "This client adds /v2 itself, so its base URL must not end in /v1" if doubled else ""


DIALECTS = [
    Dialect(
        routes=_cohere_routes,
        error_body=replies.error_body,
        base_url_hint=_base_url_hint,
        model_routes=("/v1/rerank", "/v2/rerank"),
    ),
    Dialect(
        routes=_tei_routes,
        error_body=tgi.error_body,
        error_status=tgi.error_status,
        model_routes=("/rerank",),
    ),
    Dialect(
        routes=_vllm_routes,
        error_body=openai.error_body,
        model_routes=("/v1/score", "/score", "/classify"),
    ),
]
