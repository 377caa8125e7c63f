"""The standby's side: it keeps other replicas' blocks, and says whose contexts it has."""

import asyncio
import time
from functools import partial

from tokenloom.v1.worker_pb2 import StandByRequest, StandByResponse
from tokenloom_worker.engine.thread import ModelThread
from tokenloom_worker.kv_cache import Pool
from tokenloom_worker.runtimes.native.standby.blocks import FORGET_SECONDS, Blocks, Copies
from tokenloom_worker.runtimes.native.standby.wire import Assembly, from_request

_MAX_LISTED = 512


class Receiver:
    def __init__(self, blocks: Blocks, thread: ModelThread, copy_share: float) -> None:
        self._blocks = blocks
        self._thread = thread
        self._copy_share = copy_share
        self._assembly = Assembly(blocks.sizes[Pool.STATE])
        self._renewed_at: dict[int, float] = {}  # by generation, in the order of their arrival

    def generations(self) -> list[int]:
        self._assembly.forget_stale()
        oldest = time.monotonic() - FORGET_SECONDS
        self._renewed_at = {name: at for name, at in self._renewed_at.items() if at > oldest}
        return list(self._renewed_at)

    async def stand_by(self, request: StandByRequest) -> StandByResponse:
        reply = StandByResponse(full=True)
        if self._blocks.movable and request.block_format == self._blocks.format:
            digests, copies = await asyncio.to_thread(self._unpack, request)
            share = 1 if request.handover else self._copy_share
            keep = partial(self._blocks.keep, digests, copies, share)
            reply = await asyncio.wrap_future(self._thread.submit(keep))
        has_place = request.generation in self._renewed_at or len(self._renewed_at) < _MAX_LISTED
        # Before a hand-over, a standby that takes no blocks is told to compute them.
        if has_place and (self._blocks.usable(reply) or request.handover):
            self._renewed_at[request.generation] = time.monotonic()
        return reply

    def _unpack(self, request: StandByRequest) -> tuple[list[bytes], Copies]:
        digests, parts = from_request(request, self._blocks.sizes)
        return digests, self._assembly.add(digests, parts)
