"""The runtime of an embedding model, a cross-encoder or a classifier."""

from typing import NoReturn

from tokenloom import TokenloomError
from tokenloom.v1 import model_pb2
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from tokenloom.v1.generate_pb2 import Start
from tokenloom.v1.registry_pb2 import Load
from tokenloom_worker.engine.thread import ModelThread
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.encoder.batches import EncoderBatches
from tokenloom_worker.runtimes.local.embedder import Embedder
from tokenloom_worker.runtimes.local.scorer import Scorer
from tokenloom_worker.runtimes.local.watchdog import Watchdog
from tokenloom_worker.runtimes.pipeline.served import embeddings_only
from tokenloom_worker.runtimes.pipeline.tokenizing import Tokenizing


class EncoderRuntime:
    def __init__(self, model: LoadedModel, stall_seconds: float) -> None:
        self.info = model.info
        self.max_running = model.engine.max_running
        self._model = model
        self._watchdog = Watchdog(stall_seconds, model.backend.ranks.lost, self._fail_all)
        self._thread = ModelThread(self._watchdog.report_crash)
        self._embedder = Embedder(model, EncoderBatches(model, self._thread))
        self._scorer = Scorer()
        self._tokenizing = Tokenizing(model)
        self._thread.start(lambda: self._thread.run_commands(wait=True))

    @property
    def ailment(self) -> str:
        return self._watchdog.ailment

    @property
    def fatal_error(self) -> str:
        return self._watchdog.fatal_error

    def generate(self, start: Start, timeline: Timeline) -> NoReturn:
        raise embeddings_only(self._model)

    async def embed(self, request: EmbedRequest) -> EmbedResponse:
        return await self._embedder.embed(request)

    async def score(self, request: ScoreRequest) -> ScoreResponse:
        return await self._scorer.score(request, self._model, self._embedder.logits)

    async def tokenize(self, request: model_pb2.TokenizeRequest) -> model_pb2.TokenizeResponse:
        return await self._tokenizing.encode(request)

    async def detokenize(self, request: model_pb2.DetokenizeRequest) -> str:
        return await self._tokenizing.decode(request)

    def load(self) -> Load:
        return Load()

    def tick(self) -> None:
        self._watchdog.tick(self._thread.current_step)

    def close(self, error: TokenloomError) -> None:
        self._fail_all(error)
        self._thread.stop()

    def _fail_all(self, error: TokenloomError) -> None:
        self._embedder.batches.fail_all(error)
