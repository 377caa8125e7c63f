"""Answers Tokenize and Detokenize, off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from tokenloom._rpc import failures
from tokenloom.v1 import model_pb2 as pb
from tokenloom_worker.serving.parameters import check_known_fields, check_token_ids
from tokenloom_worker.serving.served_model import ServedModel

_TOKENIZE_SLOTS = 128
_MAX_SPANS = 2**18  # each is an object in the gateway's JSON

Result = TypeVar("Result")


class Tokenizing:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        # Its input need not fit the context, so it must not queue with generations and resumes.
        self._tokenize_thread = ThreadPoolExecutor(1, "tokenize")
        self._tokenize_slots = asyncio.Semaphore(_TOKENIZE_SLOTS)

    async def encode(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        return await self._in_thread(self._encode, request)

    async def decode(self, request: pb.DetokenizeRequest) -> str:
        return await self._in_thread(self._decode, request)

    def _encode(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        tokenizer, ids = self._model.tokenizer, self._model.encode(request)
        response = pb.TokenizeResponse(token_ids=ids)
        if not request.with_spans:
            return response
        if len(ids) > _MAX_SPANS:
            raise failures.invalid("inputs", f"may have {_MAX_SPANS} tokens here, not {len(ids)}")
        spans = tokenizer.byte_spans(request.prompt) if request.HasField("prompt") else None
        response.text = request.prompt
        if spans is None:
            pieces = list(map(tokenizer.token_bytes, ids))
            response.text = b"".join(pieces).decode(errors="replace")
            spans = list(pairwise(accumulate(map(len, pieces), initial=0)))
        response.spans.extend(pb.Span(start=start, end=end) for start, end in spans)
        return response

    def _decode(self, request: pb.DetokenizeRequest) -> str:
        ids = list(request.token_ids)
        check_token_ids(ids, self._model.tokenizer.size, "token_ids")
        return self._model.tokenizer.decode(ids)

    async def _in_thread(self, work: Callable[[Any], Result], request: Any) -> Result:
        check_known_fields(request, "request")
        if self._tokenize_slots.locked():
            raise failures.overloaded(f"a worker takes {_TOKENIZE_SLOTS} Tokenize calls at a time")
        async with self._tokenize_slots:
            return await asyncio.wrap_future(self._tokenize_thread.submit(work, request))
