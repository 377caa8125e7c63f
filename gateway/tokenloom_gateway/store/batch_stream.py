"""Keeps one stream to a store replica, and answers the lines that come on it."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.transport import HEARTBEAT_SECONDS
from tokenloom.v1 import batch_pb2 as pb
from tokenloom.v1.batch_pb2_grpc import BatchServiceStub
from tokenloom_gateway.store.batch_lines import SMALL_ANSWER_BYTES, LineAnswerer
from tokenloom_gateway.store.client import StoreClient, read_next

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5


async def keep_answering(store: StoreClient, answerer: LineAnswerer) -> None:
    """Until it is cancelled. A store that is down is not worth a line in the log."""
    logged = ""
    while True:
        try:
            if store.exists:  # which changes if the store restarts with another --database
                with store.converse(lambda channel: BatchServiceStub(channel).AnswerLines) as call:
                    await _Stream(call, answerer).run()
        except TokenloomError as error:
            if not (error.retryable or error.reason == Reason.NO_STORE or error.message == logged):
                log.warning("cannot answer the lines of batches: %s", error)
                logged = error.message
        await asyncio.sleep(_PAUSE_SECONDS)


class _Stream:
    def __init__(self, call: Any, answerer: LineAnswerer) -> None:
        self._call, self._answerer = call, answerer
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by a line's id
        self._unsent: deque[tuple[pb.BatchAnswer, asyncio.Event]] = deque()
        self._has_answers = asyncio.Event()

    async def run(self) -> None:
        writing = asyncio.create_task(self._keep_writing())
        try:
            while (message := await read_next(self._call)) is not grpc.aio.EOF:
                for line in message.lines:
                    self._begin(line)
                for id_ in message.dropped_ids:
                    if task := self._tasks.get(id_):
                        task.cancel()
        finally:
            for task in (writing, *self._tasks.values()):
                task.cancel()

    def _begin(self, line: pb.BatchLine) -> None:
        own = pb.BatchLine()
        own.CopyFrom(line)  # or it would keep its whole message alive
        self._tasks[line.id] = task = asyncio.create_task(self._answer(own))
        task.add_done_callback(partial(self._tasks.pop, line.id))

    async def _answer(self, line: pb.BatchLine) -> None:
        try:
            async with self._answerer.answer(line) as answer:
                await self._send(answer)
        except Exception as error:  # without an answer, the batch would wait for its whole window
            log.exception("line %d of %s failed", line.number, line.batch_id)
            bug = failures.internal(error)
            problem = pb.BatchError(code=bug.reason, message=bug.message)
            await self._send(pb.BatchAnswer(id=line.id, error=problem))

    async def _send(self, answer: pb.BatchAnswer) -> None:
        self._unsent.append((answer, taken := asyncio.Event()))
        self._has_answers.set()
        await taken.wait()

    async def _keep_writing(self) -> None:
        offered, offer_at = None, 0.0
        # A write fails only when the stream has ended, which its reader finds too.
        with suppress(grpc.aio.BaseError, grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                message = self._next_answers()
                if time.monotonic() >= offer_at:
                    offer_at = time.monotonic() + HEARTBEAT_SECONDS / 2
                    if (offer := self._answerer.offer()) != offered:
                        message.offer.CopyFrom(offered := offer)
                await self._call.write(message)
                del message
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._has_answers.wait()

    def _next_answers(self) -> pb.AnswerLinesRequest:
        """Small answers, and then at most one large one."""
        message, size_bytes = pb.AnswerLinesRequest(), 0
        while self._unsent and size_bytes < SMALL_ANSWER_BYTES:
            answer, taken = self._unsent.popleft()
            message.answers.append(answer)
            size_bytes += answer.ByteSize()
            taken.set()
        if not self._unsent:
            self._has_answers.clear()
        return message
