"""The JSON that the OpenAI routes send."""

import base64
import struct
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from tokenloom import Result, TokenloomError
from tokenloom.v1.embed_pb2 import EmbedResponse
from tokenloom.v1.model_pb2 import Model
from tokenloom_gateway import sse
from tokenloom_gateway.choices import Choices
from tokenloom_gateway.errors import http_headers, http_status

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: TokenloomError) -> Json:
    status = http_status(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    fields = {"message": error.message, "type": kind, "param": error.field or None}
    return {"error": fields | {"code": error.reason}}


def error_response(error: TokenloomError) -> JSONResponse:
    return JSONResponse(error_body(error), http_status(error), http_headers(error))


def model_entry(name: str, model: Model) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": model.load_time.seconds,
        "owned_by": "tokenloom",
        "root": model.names[0],
        "max_model_len": model.context_length,
    }


def embeddings_response(response: EmbedResponse, model: str | None, packed: bool) -> Response:
    def entry(index: int, values: Sequence[float]) -> bytes:
        raw = struct.pack(f"<{len(values)}f", *values) if packed else b""
        vector = base64.b64encode(raw).decode() if packed else list(values)
        return to_json({"object": "embedding", "index": index, "embedding": vector})

    # Entry by entry: one call for megabytes of floats would hold the GIL against live streams.
    data = b",".join(entry(i, vector.values) for i, vector in enumerate(response.embeddings))
    usage = {"prompt_tokens": response.prompt_tokens, "total_tokens": response.prompt_tokens}
    head = to_json({"object": "list", "model": model or response.model, "usage": usage})
    return Response(b'%s,"data":[%s]}' % (head[:-1], data), media_type="application/json")


class Reply:
    """The answer to one request, whole or streamed. Chat and completions differ in a few keys."""

    def __init__(self, choices: Choices, *, chat: bool, model: str | None, n: int) -> None:
        accepted = choices.generations[0].accepted
        self._choices = choices
        self._chat = chat
        self._n = n
        self._head: Json = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model or accepted.model,
            "system_fingerprint": f"{accepted.model_fingerprint[:8]}-{accepted.numerics_id[:8]}",
        }

    async def whole(self) -> Json:
        results = await self._choices.results()
        choices = []
        for index, result in enumerate(results):
            message = {"role": "assistant", "content": result.text}
            content = {"message": message} if self._chat else {"text": result.text}
            choices.append(_choice(index, content, result))
        return self._head | {"choices": choices, "usage": self._usage(results)}

    async def events(self, include_usage: bool) -> AsyncGenerator[bytes]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._chat else {})
        head |= {"usage": None} if include_usage else {}
        results: dict[int, Result] = {}

        def chunk(index: int, delta: Json, result: Result | None = None) -> bytes:
            content = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
            return sse.event(head | {"choices": [_choice(index, content, result)]})

        for index in range(len(self._choices.generations) if self._chat else 0):
            yield chunk(index, {"role": "assistant", "content": ""})
        try:
            async with aclosing(self._choices.pieces()) as pieces:
                async for index, piece in pieces:
                    if isinstance(piece, Result):
                        results[index] = piece
                        yield chunk(index, {}, piece)
                    elif piece.text:
                        yield chunk(index, {"content": piece.text})
        except TokenloomError as error:
            yield sse.event(error_body(error))  # and no [DONE], which would say that all is well
            return
        if include_usage:
            usage = self._usage([results[index] for index in sorted(results)])
            yield sse.event(head | {"choices": [], "usage": usage})
        yield b"data: [DONE]\n\n"

    def _usage(self, results: Sequence[Result]) -> Json:
        prompts = [result.usage for result in results[:: self._n]]  # each counts once, whatever n
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(result.usage.completion_tokens for result in results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }


def _choice(index: int, content: Json, result: Result | None) -> Json:
    reason = result and ("length" if result.finish_reason == "length" else "stop")
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}
