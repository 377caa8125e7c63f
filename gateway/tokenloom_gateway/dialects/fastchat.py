"""FastChat's token check. Its other routes are OpenAI's, under further paths."""

from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from tokenloom.internal.requests import tokenize_request
from tokenloom_gateway.dialects.common.dialect import Dialect, RouteContext
from tokenloom_gateway.dialects.common.documented import documented
from tokenloom_gateway.dialects.common.models import describe
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.fields import Integer
from tokenloom_gateway.dialects.openai.replies import error_body
from tokenloom_gateway.dialects.openai.requests import MAX_CHOICES
from tokenloom_gateway.dialects.openai.routes import chat_route
from tokenloom_gateway.dialects.openai.shapes import Error


class PromptToCheck(BaseModel):
    model: str
    prompt: str
    max_tokens: Integer


class TokenCheckBody(BaseModel):
    prompts: Annotated[list[PromptToCheck], Field(fail_fast=True, max_length=MAX_CHOICES)]
    """Each has `model`, `prompt` and `max_tokens`. The reply says whether each fits."""


class CheckedPrompt(BaseModel):
    fits: bool
    tokenCount: int
    contextLength: int


class TokenCheck(BaseModel):
    prompts: list[CheckedPrompt]


def _routes(context: RouteContext) -> APIRouter:
    router, mesh = APIRouter(tags=["FastChat"]), context.mesh

    @router.post("/api/v1/token_check", **documented(TokenCheck, Error, TokenCheckBody))
    async def token_check(request: Request) -> Response:
        checked = []
        for item in (await bodies.read(request, TokenCheckBody)).prompts:
            wanted = tokenize_request(item.prompt, {"model": item.model})
            count = len((await mesh.awaiting(mesh.tokenize, wanted)).token_ids)
            limit = (await describe(mesh, item.model)).context_length
            fits = count + item.max_tokens <= limit
            checked.append(CheckedPrompt(fits=fits, tokenCount=count, contextLength=limit))
        return JSONResponse(TokenCheck(prompts=checked).model_dump())

    router.routes += chat_route("/api/v1/chat/completions", context)
    return router


DIALECT = Dialect(
    routes=_routes,
    error_body=error_body,
    model_paths={"/v1/engines/(.+)/embeddings": "/v1/embeddings"},
)
