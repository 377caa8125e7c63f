"""Answers a batch's line through the gateway's own routes, so that all their rules apply."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from pydantic import AliasChoices, AliasPath, BaseModel, Field
from starlette.types import ASGIApp, Message, Scope

from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.request_ids import REQUEST_ID_HEADER
from tokenloom.v1 import batch_pb2 as pb
from tokenloom_gateway.keys.keyring import Keyring
from tokenloom_gateway.keys.mesh import KeyedMesh
from tokenloom_gateway.limits.lanes import LANES
from tokenloom_gateway.store.batch_offer import has_priorities, leaves_room, offer_of
from tokenloom_service.batches import EMBEDDINGS, RESPONSES, line_id

LATE_PRIORITY = 2**31 - 1  # no key's min_priority is later
MAX_ANSWER_BYTES = 15 * 2**20  # the store takes messages of 16 MiB
SMALL_ANSWER_BYTES = 256 * 1024

_LARGE_ANSWERS = 2  # in memory at a time
_ROOM_POLL_SECONDS = 0.05
_PASSING_STATUSES = (429, 503)


def _count(*paths: str) -> int:
    aliases = AliasChoices(*(AliasPath("usage", *path.split(".")) for path in paths))
    return Field(0, validation_alias=aliases)


class _Usage(BaseModel):
    """A reply's, as chats, completions, embeddings or responses spell it."""

    input_tokens: int = _count("prompt_tokens", "input_tokens")
    output_tokens: int = _count("completion_tokens", "output_tokens")
    cached_tokens: int = _count(
        "prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens"
    )
    reasoning_tokens: int = _count(
        "completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens"
    )


class LineAnswerer:
    def __init__(self, app: ASGIApp, mesh: KeyedMesh, keyring: Keyring) -> None:
        self._app, self._mesh, self._keyring = app, mesh, keyring
        self._large_answers = asyncio.Semaphore(_LARGE_ANSWERS)
        self._takes_priority: dict[str, bool] = {}  # by each served name

    def offer(self) -> pb.BatchOffer:
        """Also brings what this knows of the models up to date."""
        workers = self._mesh.whole_snapshot().workers
        self._takes_priority = {}
        for model in (model for worker in workers for model in worker.models):
            for name in model.names:  # a replica that refuses a priority passes the line on
                self._takes_priority[name] = self._takes_priority.get(name) or has_priorities(model)
        return offer_of(workers, self._keyring)

    @asynccontextmanager
    async def answer(self, line: pb.BatchLine) -> AsyncIterator[pb.BatchAnswer]:
        """A large answer holds up the next until this block ends."""
        await LANES.take_turn()
        await self._await_room(line.owner)
        async with AsyncExitStack() as held:
            yield await self._ask(line, held)

    async def _await_room(self, owner: str) -> None:
        while (key := self._keyring.callers.get(owner)) and key.name:
            if leaves_room(key, self._keyring.usage[key.name]):
                return
            await asyncio.sleep(_ROOM_POLL_SECONDS)

    async def _ask(self, line: pb.BatchLine, held: AsyncExitStack) -> pb.BatchAnswer:
        # Without keys a worker takes each request id for a caller, and every caller keeps a slot.
        request_id = line_id(line.batch_id, line.number) if line.owner else line.batch_id
        answer, reply = pb.BatchAnswer(id=line.id, request_id=request_id), bytearray()
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": (body := self._body_of(line))})
        is_whole = False

        async def send(message: Message) -> None:
            nonlocal is_whole
            if message["type"] == "http.response.start":
                answer.http_status = message["status"]
            elif len(reply) <= MAX_ANSWER_BYTES:
                piece, is_whole = message["body"], not message.get("more_body")
                if len(reply) <= SMALL_ANSWER_BYTES < len(reply) + len(piece):
                    await held.enter_async_context(self._large_answers)
                reply.extend(piece)
                if len(reply) > MAX_ANSWER_BYTES:  # which cancels the request
                    incoming.put_nowait({"type": "http.disconnect"})

        await self._app(self._scope_of(line, request_id, len(body)), incoming.get, send)
        if len(reply) > MAX_ANSWER_BYTES:
            problem = f"its reply is larger than the limit of {MAX_ANSWER_BYTES} bytes in a batch"
            return _failed(line, Reason.REPLY_TOO_LARGE, problem)
        if not is_whole:
            return _failed(
                line, Reason.INTERNAL_ERROR, "its reply broke off: see the gateway's log"
            )
        answer.body = bytes(reply)
        if answer.http_status == 200:
            answer.usage.CopyFrom(pb.BatchUsage(**_Usage.model_validate_json(reply).model_dump()))
        else:
            self._note_error(line, answer)
        return answer

    def _body_of(self, line: pb.BatchLine) -> bytes:
        """Of a field that is given twice the last counts, so the body need not be parsed here."""
        own: dict[str, object] = {"store": False} if line.endpoint == RESPONSES else {}
        known = self._takes_priority
        if line.endpoint != EMBEDDINGS and known.get(line.model, any(known.values())):
            own["priority"] = LATE_PRIORITY
        if not own:
            return line.body
        fields = json.dumps(own).encode()
        return fields if line.body == b"{}" else b"%b,%b" % (line.body[:-1], fields[1:])

    def _scope_of(self, line: pb.BatchLine, request_id: str, size_bytes: int) -> Scope:
        headers = {REQUEST_ID_HEADER: request_id, "content-length": str(size_bytes)}
        if line.owner:
            headers["authorization"] = f"Bearer {self._keyring.stand_in_for(line.owner)}"
        return {
            "type": "http",
            "method": "POST",
            "path": line.endpoint,
            "query_string": b"",
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }

    def _note_error(self, line: pb.BatchLine, answer: pb.BatchAnswer) -> None:
        error = json.loads(answer.body)["error"]
        code, message = error["code"], error["message"]
        if code == Reason.INVALID_API_KEY:
            message = "the API key that made this batch has been removed"
        answer.error.CopyFrom(pb.BatchError(code=code, message=message, param=error["param"]))
        # A model that is served, and still not found, is one that the key may no longer use.
        is_loading = line.awaits_model and not Mesh.is_served(self._mesh, line.model)  # to any key
        may_pass = answer.http_status in _PASSING_STATUSES and code != Reason.LOAD_FAILED
        answer.retryable = may_pass or (code == Reason.MODEL_NOT_FOUND and is_loading)


def _failed(line: pb.BatchLine, reason: Reason, message: str) -> pb.BatchAnswer:
    return pb.BatchAnswer(id=line.id, error=pb.BatchError(code=reason.value, message=message))
