"""A live generation, for plain and for asyncio code."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, Unpack

from tokenloom._move import Move
from tokenloom.internal import requests
from tokenloom.internal.mesh.inbox import Inbox
from tokenloom.internal.mesh.source import Source
from tokenloom.internal.parameters import Parameters
from tokenloom.internal.resuming.inbox import CheckedInbox, Part
from tokenloom.internal.rpc.enums import FINISH_NAMES
from tokenloom.v1 import generate_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Result:
    """A whole answer.

    Attributes:
        finish_reason: "end_token", "stop_token", "stop_string", "length" or "tool_calls".
        stop: The stop string that matched, or "".
        usage: All zeros if an upstream server told no counts.
        inexact: It was resumed where equal bits are not promised, so it may have changed.
    """

    text: str
    reasoning: str
    tool_calls: list[pb.ToolCall]
    token_ids: list[int]
    logprobs: list[pb.Logprob]
    prompt_logprobs: list[pb.Logprob]
    finish_reason: str
    stop: str
    usage: pb.Usage
    inexact: bool


class _Generation:
    def __init__(
        self, mesh: Source, start: pb.Start, wake: Callable[[], None], part: Part | None
    ) -> None:
        self._inbox = CheckedInbox(mesh, start, wake, part) if part else Inbox(mesh, start, wake)
        self._resumption = part.resumption if part else None
        weakref.finalize(self, self._inbox.cancel)

    @property
    def accepted(self) -> pb.Accepted:
        """The prompt's ids, the parameters as they apply (the seed too) and the first worker.

        Its `ignored` names the hints, such as reasoning_effort, that the model cannot follow.
        With an upstream server there are no ids, and only the parameters that are known.
        """
        return self._inbox.accepted

    @property
    def moves(self) -> Sequence[Move]:
        """The changes of worker up to the last delta that was read. It grows with reading."""
        return self._inbox.moves

    @property
    def last_event_id(self) -> str | None:
        """With `resumable=True`, the option that continues after the last delta that was read."""
        resumption = self._resumption
        return resumption.event_id(resumption.deltas).decode() if resumption else None

    def cancel(self) -> None:
        """Stops the generation, if it is live. Reading on then raises CANCELLED."""
        self._inbox.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _result(self) -> Result:
        finished, answer = self._inbox.finished, self._inbox.answer.whole()
        assert finished
        return Result(
            text=answer.text,
            reasoning=answer.reasoning,
            tool_calls=list(answer.tool_calls),
            token_ids=list(answer.token_ids),
            logprobs=list(answer.logprobs),
            prompt_logprobs=list(answer.prompt_logprobs),
            finish_reason=FINISH_NAMES.get(finished.reason, "unspecified"),
            stop=finished.stop,
            usage=finished.usage,
            inexact=finished.inexact,
        )


class Generation(_Generation):
    """Iterates over an answer's deltas, which have `text`, `token_ids` and the rest of Delta.

    It is cancelled when it is dropped, or at the end of a `with` block.
    """

    def __init__(self, mesh: Source, start: pb.Start, _part: Part | None = None) -> None:
        self._ready = threading.Event()
        super().__init__(mesh, start, self._ready.set, _part)

    def __iter__(self) -> Iterator[pb.Delta]:
        return self

    def __next__(self) -> pb.Delta:
        while not self._inbox.finished:
            if (event := self._next_event()).HasField("delta"):
                return event.delta
        raise StopIteration

    def result(self) -> Result:
        """Waits for the rest, and returns the whole answer."""
        for _ in self:
            pass
        return self._result()

    def update(self, **parameters: Unpack[Parameters]) -> int:
        """Changes parameters. Returns how many tokens were generated under the earlier ones."""
        return self._inbox.update(requests.update(parameters)).result()

    def _await_acceptance(self) -> Self:
        try:
            self._next_event()
        except BaseException:
            self.cancel()
            raise
        return self

    def _catch_up(self) -> Self:
        """Skips the deltas that an earlier reader has had."""
        if resumption := self._resumption:
            try:
                resumption.open([self.accepted])
                while resumption.deltas < resumption.delivered and next(self, None) is not None:
                    pass
                resumption.verify(resumption.deltas)
            except BaseException:
                self.cancel()
                raise
        return self

    def _next_event(self) -> pb.Event:
        while (event := self._inbox.take()) is None:
            self._ready.wait()
            self._ready.clear()
        return event


class AsyncGeneration(_Generation):
    """Generation, for `async for`. It belongs to the event loop that started it."""

    def __init__(self, mesh: Source, start: pb.Start, _part: Part | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        readers: list[asyncio.Future[None]] = []

        def wake() -> None:  # must not hold `self`, which is cancelled by being dropped
            while readers:
                if not (reader := readers.pop()).done():
                    reader.set_result(None)

        self._readers = readers
        super().__init__(mesh, start, partial(mesh.calls_into(self._loop).add, wake), _part)

    def __aiter__(self) -> AsyncIterator[pb.Delta]:
        return self

    async def __anext__(self) -> pb.Delta:
        while not self._inbox.finished:
            if (event := self._inbox.take()) is None:
                await self._arrival()
            elif event.HasField("delta"):
                return event.delta
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def result(self) -> Result:
        """Waits for the rest, and returns the whole answer."""
        async for _ in self:
            pass
        return self._result()

    async def update(self, **parameters: Unpack[Parameters]) -> int:
        """Changes parameters. Returns how many tokens were generated under the earlier ones."""
        return await asyncio.wrap_future(self._inbox.update(requests.update(parameters)))

    async def _await_acceptance(self) -> Self:
        try:
            while self._inbox.take() is None:
                await self._arrival()
        except BaseException:
            self.cancel()
            raise
        return self

    async def _catch_up(self) -> Self:
        if resumption := self._resumption:
            try:
                resumption.open([self.accepted])
                while resumption.deltas < resumption.delivered:
                    if await anext(self, None) is None:
                        break
                resumption.verify(resumption.deltas)
            except BaseException:
                self.cancel()
                raise
        return self

    def _arrival(self) -> asyncio.Future[None]:
        self._readers.append(arrival := self._loop.create_future())
        return arrival
