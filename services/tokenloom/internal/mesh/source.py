"""Where a generation's events come from: the mesh or, for a background response, the store."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from tokenloom.internal.mesh.loop_calls import LoopCalls
from tokenloom.v1 import generate_pb2 as pb


class Handle(Protocol):
    def grant(self, tokens: int) -> None: ...

    def update(self, update: pb.Update) -> None: ...

    def cancel(self) -> None:
        """Called on any thread, by the garbage collector too."""


class Source(Protocol):
    def start(self, start: pb.Start, emit: Callable[[pb.Event], object]) -> Handle: ...

    def calls_into(self, loop: asyncio.AbstractEventLoop) -> LoopCalls: ...
