"""Answers Tokenize and Detokenize, off the event loop."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from tokenloom.internal.images import count_images
from tokenloom.internal.rpc import failures
from tokenloom.v1 import model_pb2 as pb
from tokenloom.v1.generate_pb2 import GenerationSpec
from tokenloom_worker.host.admission import CallLimit
from tokenloom_worker.host.checks.parameters import check_known_fields, check_token_ids
from tokenloom_worker.host.threads import TextPool, Ticket, current_owner
from tokenloom_worker.runtimes.pipeline.images import ImageReader, work_bytes
from tokenloom_worker.runtimes.pipeline.served import ServedModel, embeddings_only
from tokenloom_worker.text.tokenizer import MAX_TOKENS, TooManyTokensError
from tokenloom_worker.text.windows import UnsplittableError, decode_in_windows

_MAX_CALLS = 128
_MAX_SPANS = 2**18  # each span is an object in the gateway's JSON
_MAX_TEXT_BYTES = 2**24
_SLICE_TOKENS = 2**16  # protobuf holds the GIL while it copies a slice

Result = TypeVar("Result")


def encode_input(
    model: ServedModel, request: GenerationSpec | pb.TokenizeRequest, most: int = MAX_TOKENS
) -> list[int]:
    """The ids of a prompt or a chat. Call this off the event loop, since a long input is slow.

    May stop at `most` tokens, with TooManyTokensError.
    """
    if not (request.HasField("prompt") or request.HasField("chat")):
        raise failures.invalid("input", "is required: give a prompt or a chat")
    try:
        if request.HasField("prompt") and request.no_special_tokens:
            return model.tokenizer.encode(request.prompt, most)
        if request.HasField("prompt"):
            return model.tokenizer.encode_prompt(request.prompt, most)
        if model.chat_format is None:
            raise embeddings_only(model)
        return model.chat_format.encode(request.chat, most)
    except UnsplittableError as error:
        field = "prompt" if request.HasField("prompt") else "messages"
        raise failures.invalid(field, str(error)) from error


class Tokenizing:
    def __init__(self, model: ServedModel, images: ImageReader | None = None) -> None:
        self._model = model
        self._images = images
        # An input here can be far longer than the context, so generations must not queue behind it.
        self._threads = TextPool("tokenize")
        self._calls = CallLimit("Tokenize", _MAX_CALLS)

    async def encode(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        return await self._in_thread(self._encode, request, work_bytes(request.chat))

    async def decode(self, request: pb.DetokenizeRequest) -> str:
        return await self._in_thread(self._decode, request)

    def _encode(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        tokenizer, most = self._model.tokenizer, _MAX_SPANS if request.with_spans else MAX_TOKENS
        try:
            if self._images and count_images(request.chat):
                ids, _ = self._images.encode(request.chat, room=most)
            else:
                ids = encode_input(self._model, request, most)
            if len(ids) > most:
                raise TooManyTokensError
        except TooManyTokensError:
            field = "inputs" if request.with_spans else "prompt" if request.prompt else "messages"
            raise failures.invalid(field, f"may have {most} tokens here") from None
        response = pb.TokenizeResponse()
        for begin in range(0, len(ids), _SLICE_TOKENS):
            response.token_ids.extend(ids[begin : begin + _SLICE_TOKENS])
        if not request.with_spans:
            return response
        spans = tokenizer.byte_spans(request.prompt) if request.HasField("prompt") else None
        if spans and request.no_special_tokens:
            end = len(spans) - len(tokenizer.suffix)
            spans = spans[end - len(ids) : end]
        response.text = request.prompt
        if spans is None:
            pieces = list(map(tokenizer.token_bytes, ids))
            response.text = b"".join(pieces).decode(errors="replace")
            spans = list(pairwise(accumulate(map(len, pieces), initial=0)))
        response.spans.extend(pb.Span(start=start, end=end) for start, end in spans)
        return response

    def _decode(self, request: pb.DetokenizeRequest) -> str:
        tokenizer, ids = self._model.tokenizer, request.token_ids
        for begin in range(0, len(ids), _SLICE_TOKENS):
            check_token_ids(ids[begin : begin + _SLICE_TOKENS], tokenizer.size, "token_ids")
        text = bytearray()
        for part in decode_in_windows(tokenizer.decode, ids):
            text += part.encode()
            if len(text) > _MAX_TEXT_BYTES:
                raise failures.invalid("token_ids", f"may spell {_MAX_TEXT_BYTES} bytes of text")
        return text.decode()

    async def _in_thread(
        self, work: Callable[[Any], Result], request: Any, further_bytes: int = 0
    ) -> Result:
        def check_and_work() -> Result:
            check_known_fields(request, "request")
            return work(request)

        ticket = Ticket(current_owner(), request.ByteSize() + further_bytes)
        with self._calls.held_by(ticket.owner.caller):
            return await self._threads.run(ticket, check_and_work)
