"""The running worker's side: it brings its standby the contexts that are slow to compute.

Nothing waits for the standby but a hand-over, and the generation goes on meanwhile.
"""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from functools import partial

from tokenloom import TokenloomError
from tokenloom.internal.routing.prefixes import generation_checksum
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.worker_pb2 import StandByRequest
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.engine.thread import ModelThread
from tokenloom_worker.kv_cache import BLOCK_TOKENS, Pool
from tokenloom_worker.runtimes.native.standby.blocks import (
    FORGET_SECONDS,
    RENEW_SECONDS,
    Blocks,
    Export,
)
from tokenloom_worker.runtimes.native.standby.choice import StandbyChoice
from tokenloom_worker.runtimes.native.standby.link import StandbyLink

log = logging.getLogger(__name__)

_SLOW_SECONDS = 1.0  # a context that is quicker to compute than this is simply computed again
# Blocks that are computed faster than a gigabit link carries them are not worth copying.
_MAX_BYTES_PER_SECOND = 100e6
_ROUND_BYTES = 48 * 2**20  # taken out of the cache between two steps
# A state is large, so it is copied only once the standby would have to compute for this long.
_STATE_SECONDS = 0.5
# No stream pauses while a prompt is read, so its tail may fall behind by this many times as much.
_PROMPT_LAG = 4
_LISTING_SECONDS = 1.5  # until callers have heard from a registry who stands by
_GRACE_SHARE = 0.8  # of the grace period, for which a hand-over may wait


@dataclass
class _Context:
    """A slow context, and how far the present standby has come with it."""

    sequence: Sequence
    start: pb.Start
    checksum: int
    held: int | None = None  # in blocks. None until the standby has been asked
    full: bool = False  # the standby takes no more blocks
    offered: int = 0  # the blocks that this worker had at the last exchange
    tail_at: int = 0  # where the standby's window and state are, or were last offered
    window_sent: int = 0  # how far a window has come that takes several rounds
    exchanged_at: float = -math.inf
    listed_at: float = math.inf
    expected: bool = False  # the standby has answered since the drain began
    prefill: asyncio.Task[None] | None = None

    @property
    def blocks(self) -> int:
        return max(self.offered, self.sequence.computed // BLOCK_TOKENS)

    @property
    def missing(self) -> int:
        return self.blocks - (self.held or 0)

    def note_tail(self, export: Export, resumable: int) -> None:
        if export.resumable is None:
            self.tail_at = resumable
            self.window_sent = max(export.copies[Pool.WINDOW], default=self.window_sent - 1) + 1
        else:  # this worker has no later tail to give, even if it has later blocks
            self.tail_at, self.window_sent = self.offered, 0


class Sender:
    """Reads sequences on the event loop, where a value that is a step old only delays a copy."""

    def __init__(
        self,
        blocks: Blocks,
        thread: ModelThread,
        costs: StepCostModel,
        choice: StandbyChoice,
        copies_for_crashes: bool,
        grace_seconds: float,
    ) -> None:
        self._blocks = blocks
        self._thread = thread
        self._costs = costs
        self._choice = choice
        self._copies_for_crashes = copies_for_crashes
        self._grace_seconds = grace_seconds
        self._followed: dict[Sequence, tuple[pb.Start, pb.Accepted]] = {}
        self._slow: dict[Sequence, _Context] = {}
        self._draining = False
        self._leave_by = math.inf
        self._wake = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def follow(self, sequence: Sequence, start: pb.Start, accepted: pb.Accepted) -> None:
        if sequence.params.max_tokens > 1:  # otherwise there is no stream to pause
            self._followed[sequence] = start, accepted

    def forget(self, sequence: Sequence) -> None:
        self._followed.pop(sequence, None)
        self._slow.pop(sequence, None)

    def tick(self) -> None:
        for sequence, (start, accepted) in self._followed.items():
            if sequence not in self._slow and self._needs_a_standby(sequence):
                checksum = generation_checksum(start.spec, accepted)
                self._slow[sequence] = _Context(sequence, start, checksum)
        self._wake.set()

    def after_step(self) -> None:
        """A block goes as soon as it is full, since each token left behind lengthens a pause."""
        if self._choice.link and any(map(self._is_due, self._slow.values())):
            self._wake.set()

    def may_hand_over(self, sequence: Sequence) -> bool:
        """For a draining worker: whether the generation would gain nothing by staying longer."""
        now = time.monotonic()
        if not self._draining:
            self._draining, self._leave_by = True, now + _GRACE_SHARE * self._grace_seconds
            self._choice.forgive()  # a replica that failed a while ago may be the only successor
            self.tick()
        context = self._slow.get(sequence)
        if not context or now >= self._leave_by or self._choice.none_is_able:
            return True
        if self._choice.lacks(sequence.adapter_id):
            return True
        if not context.expected or now < context.listed_at + _LISTING_SECONDS:
            return False
        if self._may_copy(context):
            has_blocks = (context.held or 0) >= context.offered
            return has_blocks and not self._tail_is_due(context, context.offered)
        return context.prefill is not None and context.prefill.done()

    def close(self) -> None:
        self._task.cancel()
        self._choice.release()

    def _needs_a_standby(self, sequence: Sequence) -> bool:
        is_slow = self._costs.prefill_seconds(0, _tokens_read(sequence)) >= _SLOW_SECONDS
        if not (is_slow or (sequence.images and sequence.generated)):  # copies save the tower too
            return False
        return self._draining or (self._copies_for_crashes and self._is_worth_copying(sequence))

    def _is_worth_copying(self, sequence: Sequence) -> bool:
        tokens = _tokens_read(sequence)
        size = tokens / BLOCK_TOKENS * self._blocks.sizes[Pool.FULL]
        size += self._blocks.tail_bytes(tokens // BLOCK_TOKENS)
        seconds = self._costs.prefill_seconds(0, tokens)
        return self._blocks.movable and size <= _MAX_BYTES_PER_SECOND * seconds

    def _may_copy(self, context: _Context) -> bool:
        return not context.full and self._is_worth_copying(context.sequence)

    def _is_due(self, context: _Context) -> bool:
        if self._choice.lacks(context.sequence.adapter_id):
            return False
        if self._draining and not context.expected:  # the standby may have gone, or be leaving too
            return True
        if time.monotonic() - context.exchanged_at >= RENEW_SECONDS:
            return True
        is_behind = context.missing > 0 or self._tail_is_due(context, context.blocks)
        return is_behind and self._may_copy(context)

    def _tail_is_due(self, context: _Context, blocks: int) -> bool:
        if not self._blocks.has_tails or blocks <= context.tail_at:
            return False
        if context.sequence.generated and not self._blocks.sizes[Pool.STATE]:
            return True  # a window moves on block by block, for no more bytes than all at once
        sending = self._blocks.tail_bytes(blocks - context.tail_at) / _MAX_BYTES_PER_SECOND
        least = max(_STATE_SECONDS, sending) * (1 if context.sequence.generated else _PROMPT_LAG)
        start, end = context.tail_at * BLOCK_TOKENS, blocks * BLOCK_TOKENS
        return self._costs.prefill_seconds(start, end) >= least

    async def _run(self) -> None:
        needed_at = time.monotonic()
        while True:
            await self._wake.wait()
            self._wake.clear()
            if self._slow:
                needed_at = time.monotonic()
                if link := await self._choice.find(self._draining):
                    await self._try_a_round(link)
            elif time.monotonic() - needed_at > FORGET_SECONDS:
                self._choice.release()

    async def _try_a_round(self, link: StandbyLink) -> None:
        try:
            await link.while_it_lives(self._round(link))
            self._choice.confirm()
        except Exception as error:
            if not isinstance(error, TokenloomError):
                log.exception("could not copy blocks")
                error = failures.internal(error)
            self._choice.set_aside(error)
            self._slow = {s: _Context(s, c.start, c.checksum) for s, c in self._slow.items()}

    async def _round(self, link: StandbyLink) -> None:
        # The contexts that are nearly there go first, so that a backlog holds none of them up.
        if not (due := sorted(filter(self._is_due, self._slow.values()), key=lambda c: c.missing)):
            return
        exports = await asyncio.wrap_future(self._thread.submit(partial(self._export, due)))
        pairs = zip(due, exports, strict=True)
        await asyncio.gather(*(self._exchange(link, *pair) for pair in pairs))

    def _export(self, due: list[_Context]) -> list[Export]:
        """Runs on the engine's thread."""
        exports, room = [], _ROUND_BYTES
        for context in due:
            copies = context.held is not None and self._may_copy(context)
            with_tail = copies and self._tail_is_due(context, context.blocks)
            tail_from = max(context.tail_at, context.window_sent) if with_tail else None
            first, most = context.held or 0, room if copies else 0
            exports.append(self._blocks.export(context.sequence, first, most, tail_from))
            room -= exports[-1].size
        return exports

    async def _exchange(self, link: StandbyLink, context: _Context, export: Export) -> None:
        header = StandByRequest(
            generation=context.checksum, block_format=self._blocks.format, handover=self._draining
        )
        reply, before = await link.copy(header, export), context.held
        context.held, context.offered = reply.held_blocks, len(export.digests)
        # A cache that is too small for the context takes blocks only by evicting earlier ones.
        stuck = bool(export.copies[Pool.FULL]) and reply.held_blocks <= (before or 0)
        context.full = reply.full or stuck or reply.resumable_blocks < (export.resumable or 0)
        context.note_tail(export, reply.resumable_blocks)
        context.exchanged_at, context.expected = time.monotonic(), header.handover
        if self._blocks.usable(reply) or header.handover:
            context.listed_at = min(context.listed_at, context.exchanged_at)
        if self._is_due(context):
            self._wake.set()
        elif header.handover and not (self._may_copy(context) or context.prefill):
            context.prefill = asyncio.create_task(self._have_computed(link, context))

    async def _have_computed(self, link: StandbyLink, context: _Context) -> None:
        """Has the standby read the context, and then the tokens that came meanwhile."""
        sequence, start, read = context.sequence, context.start, 0
        # Token ids alone do not give a standby the images.
        while sequence in self._slow and sequence.generated and not sequence.images:
            ids = sequence.token_ids[:]
            if self._costs.prefill_seconds(read, len(ids)) < _SLOW_SECONDS / 4:
                return
            spec = pb.GenerationSpec(
                model=start.spec.model if sequence.adapter_id else "",
                prompt_token_ids=pb.TokenIds(ids=ids),
                parameters=pb.Parameters(max_tokens=0),
                cache_salt=start.spec.cache_salt,
                priority=start.spec.priority,
            )
            try:
                await link.prefill(
                    pb.Start(spec=spec, caller=start.caller, request_id=start.request_id)
                )
            except TokenloomError as error:
                log.warning("%s could not read a context ahead: %s", link.worker.address, error)
                return
            read = len(ids)


def _tokens_read(sequence: Sequence) -> int:
    return len(sequence.token_ids) if sequence.generated else sequence.computed
