"""Sets a tokenizer up for an engine, and then starts that engine's generations."""

import asyncio
import logging

from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.process import ServiceError
from tokenloom_worker.host.timeline import Timeline
from tokenloom_worker.loading.tokenizing.tokenizer_only import TextFiles, load_text_files
from tokenloom_worker.runtimes.pipeline.preparing import Preparer
from tokenloom_worker.runtimes.pipeline.text_model import TextModel
from tokenloom_worker.runtimes.pipeline.tokenizing import Tokenizing
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.errors import Disagreement
from tokenloom_worker.runtimes.upstream.generation import Shared
from tokenloom_worker.runtimes.upstream.ids import agreement
from tokenloom_worker.runtimes.upstream.ids.generation import IdGeneration
from tokenloom_worker.runtimes.upstream.ids.model import IdModel
from tokenloom_worker.runtimes.upstream.ids.places import Places
from tokenloom_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_CHECK_SECONDS = 60


class IdServing:
    def __init__(self, model: IdModel, text: TextModel) -> None:
        self.model = model
        self.tokenizing = Tokenizing(model)
        self._preparer = Preparer(text)

    def generate(
        self, start: pb.Start, timeline: Timeline, shared: Shared, places: Places
    ) -> IdGeneration:
        return IdGeneration(start, timeline, self.model, shared, self._preparer, places)

    def close(self) -> None:
        self._preparer.close()


class LoadedTokenizer:
    """Construct this off the event loop. Raises a Fault if the files cannot be loaded."""

    def __init__(self, name: str, settings: WorkerSettings) -> None:
        self._name = name
        self._named = bool(settings.tokenizer)
        self._files: TextFiles = load_text_files(
            name, settings.revision, settings.chat_template, settings.trust_remote_code
        )
        self._last: tuple[object, IdServing] | None = None

    async def serve(self, connection: Connection, upstream: Upstream) -> IdServing:
        """Raises Disagreement. An engine that has come back unchanged keeps its IdServing."""
        unread = any(found.check == "tools" and found.remedy for found in self._files.text.findings)
        if unread and not self._named:  # the engine may have a parser for them
            raise ServiceError("the model's own format for tool calls is not understood")
        key = upstream.listed, upstream.info.context_length, upstream.info.defaults
        if self._last and self._last[0] == key:
            await self._check(self._last[1].model)
            return self._last[1]
        model = await asyncio.to_thread(IdModel, self._files, connection, upstream)
        await self._check(model)
        await asyncio.to_thread((text := TextModel(model)).warm_up)
        for finding in self._files.text.findings:
            log.log(logging.WARNING if finding.remedy else logging.INFO, "%s", finding)
        if self._last:
            self._last[1].close()
        self._last = key, IdServing(model, text)
        return self._last[1]

    async def _check(self, model: IdModel) -> None:
        async with asyncio.timeout(_CHECK_SECONDS):
            await agreement.check_vocabulary(model.dialect, model.tokenizer, model.info.vocab_size)
            differs = await agreement.has_another_template(
                model.dialect, model.tokenizer, model.chat_format
            )
        # A guessed tokenizer must not change the prompts that the engine gets.
        if not self._named and (differs or not self._files.text.pretrained.chat_template):
            raise Disagreement("it has another chat template")
        if differs:
            log.warning(
                "the engine has another chat template than %s, and it is unused", self._name
            )
