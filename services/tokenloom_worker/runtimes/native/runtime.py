"""The runtime of a model that generates: it connects generations to the engine."""

import asyncio
from functools import partial

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.prefixes import RecentPrefixes, for_model, prefixes_of
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1 import model_pb2
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from tokenloom.v1.registry_pb2 import Load
from tokenloom.v1.worker_pb2 import StandByRequest, StandByResponse
from tokenloom_worker.batch import BLOCK_TOKENS, Floats
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.loop import Engine
from tokenloom_worker.engine.outputs import Outputs
from tokenloom_worker.engine.sampling.readout import HostRunner, Runner
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.peers import Peers
from tokenloom_worker.host.runtime import REPORTED_PREFIXES
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.resources import available_memory_bytes
from tokenloom_worker.runtimes.encoder.batches import EncoderBatches
from tokenloom_worker.runtimes.local.embed_inputs import Ids
from tokenloom_worker.runtimes.local.embedder import Embedder
from tokenloom_worker.runtimes.local.scorer import Scorer
from tokenloom_worker.runtimes.local.watchdog import Watchdog
from tokenloom_worker.runtimes.native.adapters import Adapter, Adapters
from tokenloom_worker.runtimes.native.answers import AnswerLogits
from tokenloom_worker.runtimes.native.generation import Generation
from tokenloom_worker.runtimes.native.images.features import Features
from tokenloom_worker.runtimes.native.pooling import PooledBatches
from tokenloom_worker.runtimes.native.reads import Reads
from tokenloom_worker.runtimes.native.standby.blocks import Blocks
from tokenloom_worker.runtimes.native.standby.choice import StandbyChoice
from tokenloom_worker.runtimes.native.standby.receiver import Receiver
from tokenloom_worker.runtimes.native.standby.sender import Sender
from tokenloom_worker.runtimes.pipeline.prepare import Prepared
from tokenloom_worker.runtimes.pipeline.preparing import Preparer
from tokenloom_worker.runtimes.pipeline.served import adapter_id
from tokenloom_worker.runtimes.pipeline.text_model import TextModel
from tokenloom_worker.runtimes.pipeline.tokenizing import Tokenizing

_USUAL_HIDDEN_SIZE = 2048


class NativeRuntime:
    def __init__(
        self, model: LoadedModel, stall_seconds: float, copy_share: float, grace_seconds: float
    ) -> None:
        self.info = model.info
        self.adapters = [adapter.info for adapter in model.adapters]
        self.max_running = model.engine.max_running
        self._model = model
        self._loop = asyncio.get_running_loop()
        self._watchdog = Watchdog(stall_seconds, model.backend.ranks.lost, self._fail_all)
        self._scheduler = scheduler_for(model)
        self._engine = Engine(
            runner_for(model),
            self._scheduler,
            publish=lambda outputs: self._loop.call_soon_threadsafe(self._take_outputs, outputs),
            on_crash=self._watchdog.report_crash,
        )
        (text := TextModel(model)).warm_up()
        self._preparer = Preparer(text)
        self._adapters = Adapters(model, available_memory_bytes() if model.adapters else 0)
        self._tokenizing = Tokenizing(model, text.images)
        self._features: Features | None = None
        if text.images:
            self._features = Features(text.images, self._engine.thread, available_memory_bytes())
        self._reads = Reads(model, self._engine)
        self._pooled = PooledBatches(model, self._reads)
        # An encoder-decoder model embeds with its encoder alone.
        encoded = EncoderBatches(model, self._engine.thread) if model.backend.encoder else None
        self._embedder = Embedder(model, encoded or self._pooled)
        self._scorer = Scorer()
        self._answers = AnswerLogits(model, self._reads)
        self._live: dict[Generation, asyncio.Task[Prepared]] = {}  # with the task that prepares it
        self._by_sequence: dict[Sequence, Generation] = {}
        self._prefixes = RecentPrefixes(REPORTED_PREFIXES)
        blocks, thread = Blocks(model, self._scheduler.cache), self._engine.thread
        costs = self._scheduler.cost_model
        self._standby = StandbyChoice(model.info, self.adapters)
        self._receiver = Receiver(blocks, thread, copy_share)
        self._sender = Sender(blocks, thread, costs, self._standby, copy_share > 0, grace_seconds)

    @property
    def why_unhealthy(self) -> str:
        return self._watchdog.why_unhealthy

    @property
    def fatal_error(self) -> str:
        return self._watchdog.fatal_error

    def join(self, peers: Peers) -> None:
        self._standby.peers = peers

    async def stand_by(self, request: StandByRequest) -> StandByResponse:
        return await self._receiver.stand_by(request)

    def generate(self, start: pb.Start, timeline: Timeline) -> Generation:
        if start.spec.HasField("chat") and model_pb2.CAPABILITY_CHAT not in self.info.capabilities:
            problem = f"{self.info.names[0]} is a reranker, and cannot chat"
            raise failures.invalid("model", problem, Reason.UNSUPPORTED_OPERATION)
        adapter = self._adapters.named(start.spec.model)
        model = adapter.model if adapter else self._model
        generation = Generation(
            start, timeline, model, self._engine, self._sender.may_hand_over, self._features
        )
        generation.add_end_callback(self._forget)
        if adapter:
            self._adapters.hold(adapter)
            generation.add_end_callback(lambda _: self._adapters.release(adapter))
        preparing = self._loop.create_task(self._prepare(start, generation.owner, adapter))
        preparing.add_done_callback(partial(self._begin, generation, model.info))
        self._live[generation] = preparing
        return generation

    async def embed(self, request: EmbedRequest) -> EmbedResponse:
        if not (adapter := self._adapters.named(request.model)):
            return await self._embedder.embed(request)
        info = adapter.model.info

        async def compute(inputs: list[Ids], owner: Owner, unnormalized: bool) -> Floats:
            own = adapter_id(info), await self._adapters.weights(adapter, owner)
            return await self._pooled.embed(inputs, owner, unnormalized, *own)

        self._adapters.hold(adapter)
        try:
            response = await self._embedder.embed(request, compute)
        except TokenloomError as error:
            if error.reason == Reason.NON_FINITE_LOGITS:  # the embedder would blame the base
                error.message = str(adapter.model.non_finite)
            raise
        finally:
            self._adapters.release(adapter)
        response.model = info.names[0]
        return response

    async def score(self, request: ScoreRequest) -> ScoreResponse:
        if not (adapter := self._adapters.named(request.model)):
            return await self._scorer.score(request, self._model, self._answers.compute)

        async def compute(inputs: list[Ids], owner: Owner) -> tuple[Floats, int]:
            own = adapter_id(adapter.model.info), await self._adapters.weights(adapter, owner)
            return await self._answers.compute(inputs, owner, *own)

        self._adapters.hold(adapter)
        try:
            return await self._scorer.score(request, adapter.model, compute)
        finally:
            self._adapters.release(adapter)

    async def tokenize(self, request: model_pb2.TokenizeRequest) -> model_pb2.TokenizeResponse:
        return await self._tokenizing.encode(request)

    async def detokenize(self, request: model_pb2.DetokenizeRequest) -> str:
        return await self._tokenizing.decode(request)

    def load(self) -> Load:
        counts, cache = self._engine.counts, self._scheduler.cache
        # With no full layer, the full pool has no memory behind it, and its size means nothing.
        pool = cache.windows.pool if cache.windows and not cache.has_full_layers else cache.pool
        return Load(
            running=counts.running,
            paused=counts.paused,
            cache_tokens=pool.size * BLOCK_TOKENS,
            cache_tokens_used=counts.blocks_used * pool.size // cache.pool.size * BLOCK_TOKENS,
            generated_tokens=counts.generated_tokens,
            recent_prefixes=self._prefixes.checksums,
            standby_for=self._receiver.generations(),
            loaded_adapters=self._adapters.loaded.values(),
            cache_tokens_copied=pool.copies * BLOCK_TOKENS,
        )

    def tick(self) -> None:
        self._watchdog.tick(self._engine.thread.current_step)
        self._sender.tick()
        self._adapters.tick()

    def close(self, error: TokenloomError) -> None:
        self._fail_all(error)
        self._engine.thread.stop()
        self._preparer.close()
        self._sender.close()
        self._adapters.close()
        if self._features:
            self._features.close()

    async def _prepare(self, start: pb.Start, owner: Owner, adapter: Adapter | None) -> Prepared:
        info = adapter.model.info if adapter else None
        prepared = await self._preparer.prepare(start, owner, info)
        if adapter:  # only now, so that a bad request loads nothing
            resumed = start.HasField("resume")
            prepared.sequence.adapter = await self._adapters.weights(adapter, owner, resumed)
        return prepared

    def _begin(
        self, generation: Generation, info: model_pb2.Model, preparing: asyncio.Task[Prepared]
    ) -> None:
        if preparing.cancelled():
            return
        try:
            prepared = preparing.result()
        except TokenloomError as error:
            generation.fail(error)
        except Exception as error:
            generation.log.exception("could not be prepared")
            generation.fail(failures.internal(error))
        else:
            if not generation.ended:
                self._by_sequence[prepared.sequence] = generation
                self._prefixes.add(for_model(prefixes_of(generation.start.spec), info))
                if self._scheduler.cache.shares_prefixes:  # or no replica can hold a context ready
                    self._sender.follow(prepared.sequence, generation.start, prepared.accepted)
                generation.begin(prepared)

    def _forget(self, generation: Generation) -> None:
        self._live.pop(generation).cancel()
        if generation.prepared:
            del self._by_sequence[generation.prepared.sequence]
            self._sender.forget(generation.prepared.sequence)

    def _take_outputs(self, outputs: Outputs) -> None:
        for sequence, output in outputs:
            if generation := self._by_sequence.get(sequence):
                try:
                    generation.take(output)
                except Exception as error:  # the rest of the step must still be delivered
                    generation.log.exception("could not be decoded")
                    generation.fail(failures.internal(error))
            else:
                self._reads.take(sequence, output)
        self._sender.after_step()

    def _fail_all(self, error: TokenloomError) -> None:
        self._embedder.batches.fail_all(error)
        self._reads.fail_all(error)
        for generation in list(self._live):
            generation.fail(error)


def runner_for(model: LoadedModel) -> HostRunner | Runner:
    assert model.backend.network
    return model.backend.device_runner or HostRunner(model.backend.network, model.info.vocab_size)


def scheduler_for(model: LoadedModel) -> Scheduler:
    assert model.backend.network
    config, spec = model.engine, model.backend.network.cache.spec
    return Scheduler(
        CacheManager.of(spec, config.cache_blocks, config.window_blocks, config.state_slots),
        StepCostModel(hidden_size=model.info.embedding_dimensions or _USUAL_HIDDEN_SIZE),
        config.max_running,
        config.step_tokens,
        config.draft_tokens,
        plans_ahead=model.backend.device_runner is not None,
    )
