"""TGI's routes."""

import time
from collections.abc import Collection
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from tokenloom import __version__
from tokenloom.internal.requests import completion_start
from tokenloom.internal.rpc.transport import MAX_STOPS
from tokenloom.internal.upstream import runs_upstream
from tokenloom.v1 import model_pb2 as pb
from tokenloom_gateway.dialects.common.choices import Starts
from tokenloom_gateway.dialects.common.dialect import Dialect, RouteContext
from tokenloom_gateway.dialects.common.documented import documented
from tokenloom_gateway.dialects.common.generating import (
    begin,
    check_fan_out,
    event_stream,
    tokens_of,
    tried_again_if_broken,
)
from tokenloom_gateway.dialects.common.models import describe, describe_loaded, replicas_of
from tokenloom_gateway.dialects.common.moves import telling_moves
from tokenloom_gateway.dialects.common.requests import bodies
from tokenloom_gateway.dialects.common.requests.field_names import naming_fields
from tokenloom_gateway.dialects.common.requests.fields import present
from tokenloom_gateway.dialects.common.resuming import reconnection_of
from tokenloom_gateway.dialects.openai.requests import MAX_CHOICES, ChatBody
from tokenloom_gateway.dialects.openai.tokenizing import TokenizeBody, tokenize
from tokenloom_gateway.dialects.tgi import shapes
from tokenloom_gateway.dialects.tgi.chat_stream import adapt_chat_stream
from tokenloom_gateway.dialects.tgi.replies import (
    GenerateReply,
    error_body,
    error_status,
    tokens_with_offsets,
)
from tokenloom_gateway.dialects.tgi.requests import FIELD_NAMES, MAX_BEST_OF, GenerateBody
from tokenloom_gateway.limits.json_output import LongText, json_response
from tokenloom_gateway.request_state import state_of

_gives = partial(documented, error=shapes.Error)


def _routes(context: RouteContext) -> APIRouter:
    router = APIRouter(tags=["TGI"])
    mesh, answer = context.mesh, partial(_answer, context)

    @router.post("/", **_gives(list[shapes.Generated], body=GenerateBody, streams=True))
    @tried_again_if_broken
    async def generate_or_stream(request: Request) -> Response:
        return await answer(request, stream=None)

    @router.post("/generate", **_gives(shapes.Generated, body=GenerateBody))
    @tried_again_if_broken
    async def generate(request: Request) -> Response:
        return await answer(request, stream=False)

    @router.post("/generate_stream", **_gives(None, body=GenerateBody, streams=True))
    async def generate_stream(request: Request) -> Response:
        return await answer(request, stream=True)

    @router.post("/tokenize", **_gives(list[shapes.PlacedToken], body=GenerateBody))
    async def tokenize_inputs(request: Request) -> Response:
        body = await bodies.read_one_of(request, _tokenize_body, takes_images=True)
        if isinstance(body, TokenizeBody):
            return await tokenize(request, mesh, body)
        model = body.parameters.adapter_id or state_of(request).model_for(None)
        options = partial(present, model=model)
        response = await tokens_of(request, mesh, lambda: body.inputs, options, with_spans=True)
        return await json_response(tokens_with_offsets(response))

    @router.post("/chat_tokenize", **_gives(shapes.TokenizedChat, body=ChatBody))
    async def tokenize_chat(request: Request) -> Response:
        body = await bodies.read(request, ChatBody)
        with naming_fields(body.field_names()):
            response = await tokens_of(
                request, mesh, body.turns, body.options, with_spans=True, body=body
            )
        tokens, text = tokens_with_offsets(response), LongText(response.text)
        chat = shapes.TokenizedChat(tokenize_response=tokens, templated_text=text)
        return await json_response(chat)

    @router.get("/info", **_gives(shapes.Info))
    async def info(request: Request) -> Response:
        model = await describe(mesh, state_of(request).model_for(None))
        replicas = await replicas_of(mesh, model)
        return JSONResponse(_info(model, sum(worker.load.max_running for worker in replicas)))

    return router


def _tokenize_body(fields: Collection[str]) -> tuple[type[GenerateBody | TokenizeBody], bool]:
    """vLLM has a route of the same name."""
    from_vllm = "inputs" not in fields and ("prompt" in fields or "messages" in fields)
    return (TokenizeBody, False) if from_vllm else (GenerateBody, True)


async def _answer(context: RouteContext, request: Request, stream: bool | None) -> Response:
    """`stream` is None on the route where the body decides."""
    started_at, at_root = time.monotonic(), stream is None
    mesh, state = context.mesh, state_of(request)
    body = await bodies.read(request, GenerateBody, lenient=True)
    given, stream = body.parameters, body.stream if stream is None else stream
    options = await bodies.build(request, partial(body.options, state.model_for(None), stream))
    if await reconnection_of(request, stream):
        await mesh.await_listing(options.get("model") or "")
    model = await describe_loaded(mesh, options.get("model"))
    if (full_text := given.return_full_text) is None:
        full_text = at_root and _continues(model)
    # Logprobs carry the tokens' ids. An upstream that tells no ids may refuse logprobs too.
    if not (model.vocab_size or given.top_n_tokens or given.best_of > 1):
        del options["logprobs"]
    await check_fan_out(request, given.best_of, "best_of")
    options["request_id"] = state.request_id
    with naming_fields(FIELD_NAMES):
        start = await bodies.build(request, partial(completion_start, body.inputs, options))
    choices = await begin(request, mesh, Starts([start]), given.best_of, stream, FIELD_NAMES)
    reply = GenerateReply(choices, given, body.inputs if full_text else "")
    headers = choices.headers | {"x-compute-type": "tokenloom"}
    if stream:
        events = telling_moves(reply.events(), choices.generations[0])
        return await event_stream(events, choices, headers, context.ping_seconds)
    answer, timings = await reply.whole(started_at, len(body.inputs))
    return await json_response([answer] if at_root else answer, headers | timings)


def _continues(model: pb.Model) -> bool:
    causal = pb.CAPABILITY_PROMPT_LOGPROBS in model.capabilities  # no other model has it
    return causal or runs_upstream(model)


def _info(model: pb.Model, places: int) -> shapes.Info:
    task = "text-generation" if _continues(model) else "text2text-generation"
    generates = {pb.CAPABILITY_COMPLETION, pb.CAPABILITY_CHAT}.intersection(model.capabilities)
    return shapes.Info(
        model_id=model.names[0],
        model_sha=model.model_fingerprint,
        model_pipeline_tag=task if generates else "feature-extraction",
        max_concurrent_requests=places,
        max_best_of=MAX_BEST_OF,
        max_stop_sequences=MAX_STOPS,
        max_input_tokens=model.context_length - 1 if model.context_length else None,
        max_total_tokens=model.context_length or None,
        validation_workers=1,
        max_client_batch_size=MAX_CHOICES,
        router="tokenloom",
        version=__version__,
        sha=None,
        docker_label=None,
    )


DIALECT = Dialect(
    routes=_routes,
    error_body=error_body,
    error_status=error_status,
    health_paths=("/ping", "/"),
    model_routes=("/generate", "/generate_stream", "/tokenize", "/chat_tokenize", "/info"),
    placeholder_models=("tgi", "dummy"),  # from text-generation and from InferenceClient
    stream_adapter=adapt_chat_stream,
)
