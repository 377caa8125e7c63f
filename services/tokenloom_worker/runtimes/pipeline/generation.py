"""What a generation does with its tokens, updates and hand-overs, whichever engine draws them."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from tokenloom import TokenloomError
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_BATCH_INVARIANT
from tokenloom_worker.engine.ending import Ending
from tokenloom_worker.host.checks import parameters
from tokenloom_worker.host.runtime import BaseGeneration
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.runtimes.pipeline.prepare import Prepared
from tokenloom_worker.runtimes.pipeline.served import ServedModel

# Every update is kept for a resume, and a resume must fit in one message.
_MAX_UPDATE_BYTES = 2**20
_MAX_TOKENS_NAMED = 8
_AT_A_STOP = "it began with one of the request's stop strings"
_AT_AN_END_TOKEN = (
    "the model ended it at once. The prompt is probably not in the format that it was trained on, "
    "which `tokenloom doctor` shows"
)

Served = TypeVar("Served", bound=ServedModel)


class PipelineGeneration(BaseGeneration, Generic[Served]):
    def __init__(self, start: pb.Start, timeline: Timeline, model: Served) -> None:
        super().__init__(start, timeline)
        self.prepared: Prepared | None = None
        self.held = False
        self._model = model
        self._early_updates: list[pb.Update] = []  # sent before preparation ended
        self._early_bytes = 0
        self._update_bytes = sum(update.ByteSize() for update in start.resume.updates)

    def begin(self, prepared: Prepared) -> None:
        self.prepared = prepared
        prepared.accepted.worker_id = self.timeline.worker_id
        self.timeline.queued(prepared.sequence.prompt_tokens)
        self._latest = prepared.transcript.parameters  # may be newer than the engine's parameters
        if prepared.transcript.finished:  # the last worker died after its last token
            self._accept(0)
            self._finish(prepared.transcript.finished)
            return
        self._enter(prepared)
        for update in self._early_updates:
            self.update(update)

    def update(self, update: pb.Update) -> None:
        if not self.prepared:
            self._early_updates.append(update)
            self._early_bytes += 1 + update.ByteSize()
            if self._early_bytes > _MAX_UPDATE_BYTES:
                self.fail(_too_many_updates())
            return
        transcript, updated = self.prepared.transcript, pb.Updated()
        try:
            if self._update_bytes >= _MAX_UPDATE_BYTES:
                raise _too_many_updates()
            prompt_tokens = self.prepared.sequence.prompt_tokens
            parameters.check_beside_grammar(update.parameters, self.prepared.grammar_field)
            new = parameters.apply_update(self._latest, update, self._model.info, prompt_tokens)
            self._check_sampling(new)
            self._latest = new
            self._update_bytes += self._latest.ByteSize()
            updated.parameters.CopyFrom(self._latest)
        except TokenloomError as error:
            updated.refusal.CopyFrom(failures.to_proto(error))

        def acknowledge() -> None:
            if updated.HasField("parameters"):
                transcript.parameters = updated.parameters
            updated.position = transcript.tokens
            self._emit(pb.Event(updated=updated))

        self._change(acknowledge)

    def offer_handoff(self) -> bool:
        if not self.prepared:
            return False
        transcript, self.held = self.prepared.transcript, True
        self._change(lambda: self._emit(pb.Event(handoff=pb.Handoff(position=transcript.tokens))))
        return True

    def finish_here(self) -> None:
        if self.held:
            self.held = False
            self._change(lambda: None)

    @abstractmethod
    def _enter(self, prepared: Prepared) -> None:
        """Asks for a place in the engine. `_accept` must follow before any other event."""

    @abstractmethod
    def _change(self, then: Callable[[], None]) -> None:
        """Applies `_latest` and `held`. `then` runs at the token from which they apply."""

    def _check_sampling(self, given: pb.Parameters) -> None:
        """Raises for what the engine cannot honour."""

    def _deliver(self, token_id: int, ending: Ending | None, logprob: pb.Logprob | None) -> None:
        assert self.prepared
        transcript = self.prepared.transcript
        self.credit -= 1
        delta = transcript.push(token_id, ending)
        delta.last = transcript.finished is not None
        if logprob:
            delta.logprobs.append(logprob)
        self._emit(pb.Event(delta=delta))
        if transcript.finished:
            self._finish(transcript.finished)

    def _accept(self, cached_tokens: int) -> None:
        assert self.prepared
        resumed = self.start.HasField("resume")
        accepted = self.prepared.accepted
        accepted.cached_tokens = (
            self.start.resume.accepted.cached_tokens if resumed else cached_tokens
        )
        self._emit(pb.Event(accepted=accepted))

    def _finish(self, finished: pb.Finished) -> None:
        assert self.prepared
        if finished.reason != pb.FINISH_REASON_LENGTH and self.prepared.transcript.blank:
            cause = _AT_A_STOP if finished.stop else _AT_AN_END_TOKEN
            self.log.warning("got an empty answer: %s", cause)
        self._warn_of_dropped_controls(self.prepared.transcript.dropped_controls)
        finished.usage.prompt_tokens = self.prepared.sequence.prompt_tokens
        finished.usage.completion_tokens = self.prepared.transcript.tokens
        finished.usage.reasoning_tokens = self.prepared.transcript.reasoning_tokens
        finished.usage.cached_tokens = self.prepared.accepted.cached_tokens
        if self.start.HasField("resume"):
            cut_short = self.prepared.shortened and finished.reason == pb.FINISH_REASON_LENGTH
            info, accepted = self._model.info, self.prepared.accepted
            other_numerics = self.start.resume.accepted.numerics_id != accepted.numerics_id
            same_bits = CAPABILITY_BATCH_INVARIANT in info.capabilities and not other_numerics
            finished.inexact = cut_short or not same_bits
        self._end(pb.Event(finished=finished))

    def _warn_of_dropped_controls(self, dropped: set[int]) -> None:
        unknown = sorted(dropped.difference(self._model.info.end_token_ids))[:_MAX_TOKENS_NAMED]
        if unknown and self.start.spec.HasField("chat"):
            self.log.warning(
                "left control tokens out of the answer, as its format has no place for them: %s",
                ", ".join(repr(self._model.tokenizer.control_tokens[id_]) for id_ in unknown),
            )


def _too_many_updates() -> TokenloomError:
    return failures.invalid("update", f"is one too many: {_MAX_UPDATE_BYTES} bytes in all")
