"""Asks the engine, as often as it takes, for tokens that may come next in an answer."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.runtimes.pipeline.prepare import Prepared
from tokenloom_worker.runtimes.upstream.errors import broken
from tokenloom_worker.runtimes.upstream.health import Health
from tokenloom_worker.runtimes.upstream.ids.dialect import DrawnToken, DrawRequest, Step
from tokenloom_worker.runtimes.upstream.ids.model import IdModel
from tokenloom_worker.runtimes.upstream.ids.steering import Constraint, Steering

_BUSY_SECONDS = 0.25
_RANDOM_SEED = 2**32 - 1  # llama.cpp's seeds have 32 bits, and this value means "random"


class Writer:
    def __init__(
        self, spec: pb.GenerationSpec, prepared: Prepared, model: IdModel, health: Health
    ) -> None:
        self.requests = 0
        self.answering = False  # the latest request has left the engine's queue
        self._spec, self._prepared, self._model, self._health = spec, prepared, model, health
        self._sequence = prepared.sequence
        self._first_parameters = prepared.transcript.parameters
        self._steering = Steering(prepared.sequence.guide, model.info.vocab_size)
        self._release_seconds = 0.0

    async def tokens(self, on_step: Callable[[Step], None]) -> AsyncGenerator[DrawnToken]:
        """Never ends by itself. Call `advance` with each token before taking the next."""
        while True:
            constraint = await self._steering.constraint(self._too_early())
            if (forced := self._forced(constraint)) is not None:
                yield DrawnToken(forced)
                continue
            await asyncio.sleep(self._release_seconds)
            self._release_seconds = 0
            try:
                async with aclosing(self._draw_once(self._request(constraint), on_step)) as tokens:
                    async for drawn in tokens:
                        yield drawn
            except TokenloomError as error:
                # A caller takes `overloaded` to mean that the answer has not begun.
                updated = self._prepared.transcript.parameters is not self._first_parameters
                if error.reason != Reason.OVERLOADED or not (self._sequence.generated or updated):
                    raise await self._explained(error) from None
                await asyncio.sleep(_BUSY_SECONDS)

    def advance(self, token_id: int) -> None:
        self._steering.advance(token_id)
        self._sequence.token_ids.append(token_id)

    async def _draw_once(
        self, request: DrawRequest, on_step: Callable[[Step], None]
    ) -> AsyncGenerator[DrawnToken]:
        health, drew = self._health, False
        chosen = health.choice.chosen
        if health.why_unhealthy or not chosen or chosen.model is not self._model:
            raise Reason.UNHEALTHY.error(
                health.why_unhealthy or "the engine serves another model now"
            )
        self.requests += 1
        self.answering = False
        async with aclosing(self._model.dialect.draw(request)) as steps:
            async for step in steps:
                health.chunks += 1
                self.answering = True
                on_step(step)
                for drawn in step.tokens:
                    drew = True
                    if not await self._steering.admits(drawn.token_id, self._too_early()):
                        self._release_seconds = step.release_seconds
                        return
                    yield drawn
        if not drew:
            raise broken(f"{self._model.engine.name} ended a request without giving a token")

    async def _explained(self, error: TokenloomError) -> TokenloomError:
        """Tells a dead engine, which may come back, from a live one that failed this request."""
        if error.reason == Reason.UPSTREAM_FAILED and await self._health.is_down():
            return Reason.ENGINE_CRASHED.error(error.message)
        return error

    def _too_early(self) -> list[int]:
        params = self._sequence.params
        waits = self._sequence.generated < params.min_tokens and not self._prepared.grammar_field
        return list(params.ending_ids) if waits else []

    def _forced(self, constraint: Constraint | None) -> int | None:
        """The next token, if the engine has no choice to make and no logprob to give."""
        if not (constraint and constraint.allowed) or self._sequence.top_logprobs is not None:
            return None
        ends = self._sequence.params.ending_ids.issuperset(constraint.allowed)
        return constraint.allowed[0] if ends or len(constraint.allowed) == 1 else None

    def _request(self, constraint: Constraint | None) -> DrawRequest:
        sequence, params, too_early = self._sequence, self._sequence.params, self._too_early()
        last = params.min_tokens if too_early else params.max_tokens
        return DrawRequest(
            context=sequence.token_ids.tolist(),
            max_tokens=1 if constraint else max(1, last - sequence.generated),
            parameters=self._prepared.transcript.parameters,
            seed=self._seed(),
            seeded_by_caller=self._spec.parameters.HasField("seed"),
            ending_ids=sorted(params.ending_ids),
            allowed=constraint.allowed if constraint else (),
            banned=constraint.banned if constraint else too_early,
            top_logprobs=sequence.top_logprobs,
            cache_salt=self._spec.cache_salt,
        )

    def _seed(self) -> int:
        """Each request starts the engine's random stream again, so each needs its own seed."""
        params = self._sequence.params
        place = params.choice_index, self._sequence.generated, len(self._steering.rejected)
        if params.seed < _RANDOM_SEED and not any(place):
            return params.seed
        return zlib.crc32(b"%d %d %d %d" % (params.seed, *place)) >> 1
