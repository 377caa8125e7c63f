"""The reply of /v1/responses, whole or streamed."""

import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator

from tokenloom import TokenloomError
from tokenloom.v1.generate_pb2 import Usage
from tokenloom_gateway.dialects.common import sse
from tokenloom_gateway.dialects.common.blocks import Block, Step, steps
from tokenloom_gateway.dialects.common.choices import Choices
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.openai.logprobs import chat_entries, long_chat_entries
from tokenloom_gateway.dialects.openai.replies import error_body
from tokenloom_gateway.dialects.responses import shapes
from tokenloom_gateway.dialects.responses.custom_input import InputReader
from tokenloom_gateway.dialects.responses.head import head_of
from tokenloom_gateway.dialects.responses.requests import ResponsesBody
from tokenloom_gateway.dialects.responses.stored import ids
from tokenloom_gateway.limits.answers import ReplyBudget

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponsesReply:
    # The first events, and the status that each gives.
    OPENING: tuple[tuple[str, str], ...] = (
        ("created", "in_progress"),
        ("in_progress", "in_progress"),
    )

    def __init__(
        self,
        choices: Choices,
        body: ResponsesBody,
        key: str,
        created_at: int,
        save: Callable[[shapes.Response], Awaitable[None]] | None = None,
    ) -> None:
        """With `save`, a response is stored before its caller is told that it has ended."""
        self.choices = choices
        self._generation = choices.generations[0]
        self._key, self._save = key, save
        self._output: list[shapes.OutputItem] = []
        self._open: Block | None = None
        self._numbers = itertools.count()
        self._first_sent = 0  # earlier events are skipped, but keep their numbers
        self._offers = body.toolbox.by_name
        self._input_reader = InputReader()  # of the open block
        self._head = head_of(ids.response_id(key), created_at, body, self._generation.accepted)
        self._head["store"] = save is not None

    async def whole(self) -> shapes.Response:
        with self._generation:
            async for step in steps(self._generation, budget=ReplyBudget()):
                self._open = step.block
                if step.action == "close":
                    self._close(step.block)
            return await self._finish()

    async def events(self) -> AsyncGenerator[bytes]:
        for kind, status in self.OPENING:
            for piece in self._long_event(f"response.{kind}", response=self._unfinished(status)):
                yield piece
        try:
            async for step in steps(self._generation):
                self._open = step.block
                for event in self._events_of(step):
                    yield event
            response = await self._finish()
        except TokenloomError as error:
            self.choices.note_failure(error)  # saving may have raised it
            for piece in self._failure_events(error):
                yield piece
            return
        for piece in self._long_event(f"response.{response['status']}", response=response):
            yield piece

    def _failure_events(self, error: TokenloomError) -> Iterator[bytes]:
        yield from self._long_event("response.failed", response=self._broken(error))
        yield self._error_event(error)  # OpenAI's clients raise only for an event that has `error`

    def _error_event(self, error: TokenloomError) -> bytes:
        return self._event("error", **error_body(error), code=error.reason, message=error.message)

    def _events_of(self, step: Step) -> Iterator[bytes]:
        block = step.block
        if block.kind == "call":
            yield from self._call_events(step)
            return
        name = f"response.{_EVENTS[block.kind]}"
        place: Json = {"output_index": block.index, "item_id": self._id(block), "content_index": 0}
        if step.action == "open":
            yield self._added(block, content=[])
            yield from self._long_event("response.content_part.added", **place, part=_part(block))
        elif step.action == "grow":
            logprobs = {"logprobs": chat_entries(step.logprobs)} if block.kind == "text" else {}
            yield self._event(f"{name}.delta", **place, delta=step.piece, **logprobs)
        else:
            part = _part(block)
            texts = {key: value for key, value in part.items() if key in ("text", "logprobs")}
            yield from self._long_event(f"{name}.done", **place, **texts)
            yield from self._long_event("response.content_part.done", **place, part=part)
            yield from self._done(block, self._close(block))

    def _call_events(self, step: Step) -> Iterator[bytes]:
        block, freeform = step.block, self._is_freeform(step.block)
        name = f"response.{'custom_tool_call_input' if freeform else 'function_call_arguments'}"
        place: Json = {"output_index": block.index, "item_id": self._id(block)}
        if step.action == "open":
            self._input_reader = InputReader()
            yield self._added(block)
        elif step.action == "grow":
            if piece := self._input_reader.read(step.piece) if freeform else step.piece:
                yield self._event(f"{name}.delta", **place, delta=piece)
        else:
            if rest := self._input_reader.finish(block.cut_short):
                yield self._event(f"{name}.delta", **place, delta=rest)
            item = self._close(block)
            keys = ("input",) if freeform else ("name", "arguments")
            whole = {key: value for key, value in item.items() if key in keys}
            yield from self._long_event(f"{name}.done", **place, **whole)
            yield from self._done(block, item)

    def _added(self, block: Block, **fields: object) -> bytes:
        item = {**self._item(block), "status": "in_progress", **fields}
        return self._event("response.output_item.added", output_index=block.index, item=item)

    def _done(self, block: Block, item: shapes.OutputItem) -> Iterator[bytes]:
        return self._long_event("response.output_item.done", output_index=block.index, item=item)

    def _close(self, block: Block) -> shapes.OutputItem:
        self._open = None
        self._output.append(self._item(block))
        return self._output[-1]

    def _item(self, block: Block) -> shapes.OutputItem:
        id_ = self._id(block)
        status: shapes.ItemStatus = "incomplete" if block.cut_short else "completed"
        if block.kind == "call":
            return self._call(block, status)
        parts = [_part(block)]
        if block.kind == "text":
            return shapes.OutputText(
                id=id_, status=status, type="message", role="assistant", content=parts
            )
        return shapes.OutputText(id=id_, status=status, type="reasoning", summary=[], content=parts)

    def _call(self, block: Block, status: shapes.ItemStatus) -> shapes.OutputItem:
        offer = self._offers.get(block.call.name)  # an outside engine may invent a name
        name = offer.tool.name if offer else block.call.name
        head: shapes.CallHead = {
            "id": self._id(block),
            "status": status,
            "call_id": block.call.id,
            "name": name,
        }
        if offer and offer.namespace:
            head["namespace"] = offer.namespace
        if not self._is_freeform(block):
            return shapes.OutputCall(**head, type="function_call", arguments=block.content)
        reader = InputReader()
        text = reader.read(block.content) + reader.finish(block.cut_short)
        return shapes.OutputFreeformCall(**head, type="custom_tool_call", input=text)

    def _is_freeform(self, block: Block) -> bool:
        offer = self._offers.get(block.call.name) if block.kind == "call" else None
        return offer is not None and offer.tool.type == "custom"

    def _id(self, block: Block) -> str:
        prefix = "ctc" if self._is_freeform(block) else _ID_PREFIXES[block.kind]
        return ids.output_item_id(prefix, self._key, block.index)

    def _unfinished(self, status: str, of_open_item: shapes.ItemStatus = "incomplete") -> Json:
        unknown = dict.fromkeys(("incomplete_details", "completed_at", "usage"))
        begun = [{**self._item(self._open), "status": of_open_item}] if self._open else []
        return {**self._head, **unknown, "status": status, "output": [*self._output, *begun]}

    def _broken(self, error: TokenloomError) -> Json:
        failure = {"error": {"code": "server_error", "message": error.message}}
        return self._unfinished("failed") | failure | {"store": self._head["background"]}

    async def _finish(self) -> shapes.Response:
        result = await self._generation.result()
        cut = result.finish_reason == "length"
        response: shapes.Response = {
            **self._head,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "status": "incomplete" if cut else "completed",
            "completed_at": None if cut else self._now(),
            "output": self._output,
            "usage": _usage(result.usage) if result.usage.ByteSize() else None,
        }
        if self._save:
            await self._save(response)
        return response

    def _now(self) -> int:
        return int(time.time())

    def _event(self, kind: str, **fields: object) -> bytes:
        if (number := next(self._numbers)) < self._first_sent:
            return b""
        return sse.named_event({"type": kind, "sequence_number": number, **fields})

    def _long_event(self, kind: str, **fields: object) -> Iterator[bytes]:
        if (number := next(self._numbers)) < self._first_sent:
            return iter(())
        return sse.long_named_event({"type": kind, "sequence_number": number, **fields})


def _usage(usage: Usage) -> shapes.ResponseUsage:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _part(block: Block) -> shapes.OutputPart:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.content}
    logprobs = long_chat_entries(block.tokens)
    return {"type": "output_text", "text": block.content, "annotations": [], "logprobs": logprobs}
