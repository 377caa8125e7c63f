"""One generation on the worker's event loop, between its caller and the engine."""

import asyncio
from collections import deque
from collections.abc import Callable

from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.engine.loop import Engine
from tokenloom_worker.engine.outputs import (
    Changed,
    Dropped,
    NeedsImages,
    Output,
    Queued,
    Read,
    Sampled,
    Scheduled,
    Scored,
)
from tokenloom_worker.engine.sampling.scores import Score
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.prompt_images import PlacedImage
from tokenloom_worker.runtimes.local.errors import error_for
from tokenloom_worker.runtimes.native.images.features import Features
from tokenloom_worker.runtimes.pipeline.generation import PipelineGeneration
from tokenloom_worker.runtimes.pipeline.prepare import Prepared, to_sampling_params


class Generation(PipelineGeneration[LoadedModel]):
    def __init__(
        self,
        start: pb.Start,
        timeline: Timeline,
        model: LoadedModel,
        engine: Engine,
        may_hand_over: Callable[[Sequence], bool],
        features: Features | None,
    ) -> None:
        super().__init__(start, timeline, model)
        self._engine = engine
        self._may_hand_over = may_hand_over
        self._features = features
        self._supplying: asyncio.Task[None] | None = None
        self._awaiting_change: deque[Callable[[], None]] = deque()

    def grant(self, tokens: int) -> None:
        self.credit += tokens
        if self.prepared:
            self._engine.grant(self.prepared.sequence, tokens)

    def offer_handoff(self) -> bool:
        if not (self.prepared and self._may_hand_over(self.prepared.sequence)):
            return False
        return super().offer_handoff()

    def take(self, output: Output) -> None:
        match output:
            case Sampled(token_id, score, ending):
                self._release_features()  # the engine forgets them at each token
                self._deliver(token_id, ending, self._logprob(score) if score else None)
            case Scored(scores):
                self.credit -= 1
                self._emit(pb.Event(delta=pb.Delta(prompt_logprobs=map(self._logprob, scores))))
            case Read():
                self._finish(pb.Finished(reason=pb.FINISH_REASON_LENGTH))
            case Queued(cached_tokens):
                self._accept(cached_tokens)
            case Scheduled(cached_tokens, at):
                self.timeline.scheduled(cached_tokens, at)
            case Changed():
                self._awaiting_change.popleft()()
            case NeedsImages(images):
                self._supplying = asyncio.create_task(self._supply(images))
            case Dropped():
                self.fail(error_for(output, self._model))

    async def _supply(self, images: list[PlacedImage]) -> None:
        assert self.prepared and self._features
        sequence = self.prepared.sequence
        try:
            found = await self._features.gather(sequence, images, self.prepared.image_files)
        except TokenloomError as error:
            self.fail(error)
        else:
            self._engine.supply(sequence, found)

    def _logprob(self, score: Score) -> pb.Logprob:
        return pb.Logprob(
            token_id=score.token_id,
            token=self._model.tokenizer.token_bytes(score.token_id),
            logprob=score.logprob,
            control=score.token_id in self._model.tokenizer.control_tokens,
            top=map(self._logprob, score.top),
        )

    def _enter(self, prepared: Prepared) -> None:
        prepared.sequence.credit = self.credit
        self._engine.add(prepared.sequence)

    def _change(self, then: Callable[[], None]) -> None:
        assert self.prepared
        params = to_sampling_params(self._latest, self._model.info, self.start.spec.choice_index)
        self._awaiting_change.append(then)
        self._engine.change(self.prepared.sequence, params, self.held)

    def _release(self) -> None:
        if self.prepared:
            self._engine.remove(self.prepared.sequence)
        self._release_features()
        self._awaiting_change.clear()

    def _release_features(self) -> None:
        if self._supplying:
            assert self.prepared and self._features
            self._supplying.cancel()
            self._supplying = None
            self._features.release(self.prepared.sequence)
