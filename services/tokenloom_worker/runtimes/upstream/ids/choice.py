"""Decides whether to send the engine token ids or text. This module imports little."""

import asyncio
import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.v1.model_pb2 import CAPABILITY_COMPLETION
from tokenloom_service.process import ServiceError
from tokenloom_worker.runtimes.upstream import discovery, engines
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.errors import Disagreement
from tokenloom_worker.settings import NO_TOKENIZER, WorkerSettings

if TYPE_CHECKING:
    from tokenloom_worker.runtimes.upstream.ids.serving import IdServing, LoadedTokenizer

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_SEARCH_SECONDS = 60  # for a guessed tokenizer, since the hub may be out of reach
_LIST_SECONDS = 10
_ID_ENGINES = (engines.LLAMA_CPP, engines.VLLM, engines.SGLANG)


class TokenizerChoice:
    def __init__(self, connection: Connection, settings: WorkerSettings) -> None:
        self._connection = connection
        self._settings = settings
        self.chosen: IdServing | None = None  # None means text
        self._loading: dict[str, asyncio.Task[LoadedTokenizer]] = {}  # by name; kept once done

    async def choose(self, upstream: Upstream) -> None:
        """Raises a ServiceError if a named tokenizer cannot be used.

        Raises a TokenloomError or a TimeoutError if the engine has gone again.
        """
        self.chosen = await self._first_that_agrees(upstream)

    async def _first_that_agrees(self, upstream: Upstream) -> "IdServing | None":
        if (named := self._settings.tokenizer) == NO_TOKENIZER:
            return None
        causes = []
        for name in [named] if named else self._guesses(upstream):
            try:
                serving = await self._try(name, upstream)
            except (TokenloomError, TimeoutError):
                raise
            except Exception as error:  # whatever a guess raises, text still works
                if not isinstance(error, ServiceError):
                    log.exception("an unexpected error with the tokenizer of %s", name)
                if named:
                    raise ServiceError(f"--tokenizer {name} cannot be used: {error}") from None
                causes.append(f"The tokenizer of {name} cannot be used: {str(error).rstrip('.')}.")
            else:
                log.info("exchanging token ids, with the tokenizer of %s", name)
                return serving
        if causes:
            log.warning("exchanging text. %s", " ".join(causes))
        elif upstream.engine in _ID_ENGINES:
            log.info("exchanging text. With --tokenizer, every stream would survive a fault")
        return None

    def _guesses(self, upstream: Upstream) -> list[str]:
        if upstream.engine not in _ID_ENGINES:
            return []
        names = dict.fromkeys([upstream.listed.root, upstream.listed.id, self._settings.model])
        return [name for name in names if _is_folder(name) or _is_hub_id(name)]

    async def _try(self, name: str, upstream: Upstream) -> "IdServing":
        engine = self._connection.name
        if upstream.engine not in _ID_ENGINES:
            raise ServiceError(f"{engine} is not llama.cpp, vLLM or SGLang, so it takes no ids")
        if CAPABILITY_COMPLETION not in upstream.info.capabilities:
            raise ServiceError(f"{engine} has no route for completions")
        tokenizer = await self._loaded(name)
        try:
            return await tokenizer.serve(self._connection, upstream)
        except Disagreement as error:
            raise ServiceError(f"{engine} disagrees with it: {error}") from None
        except TokenloomError as error:
            if error.reason == Reason.OVERLOADED:
                raise
            # This raises if the engine has gone. If not, the engine lacks a route for the check.
            async with asyncio.timeout(_LIST_SECONDS):
                await discovery.find_model(self._connection, upstream.listed.id, False)
            raise ServiceError(f"it cannot be compared with the engine's: {error}") from None

    async def _loaded(self, name: str) -> "LoadedTokenizer":
        # An engine that has come back must not wait again for a search that is still going on.
        seconds = 0 if name in self._loading else _SEARCH_SECONDS
        if name not in self._loading:
            self._loading[name] = asyncio.create_task(
                asyncio.to_thread(_load, name, self._settings)
            )
        limit = None if self._settings.tokenizer else seconds
        done, _ = await asyncio.wait([self._loading[name]], timeout=limit)
        if not done:
            raise ServiceError(f"it did not load within {_SEARCH_SECONDS} s")
        return done.pop().result()


def _load(name: str, settings: WorkerSettings) -> "LoadedTokenizer":
    # transformers would import torch if it is installed, which takes seconds and is not needed.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        from tokenloom_worker.runtimes.upstream.ids.serving import LoadedTokenizer
    except ImportError as error:
        raise ServiceError(f"{error}. Install tokenloom-slim[tokenizer]") from None
    return LoadedTokenizer(name, settings)


def _is_folder(name: str) -> bool:
    return bool(name) and os.path.isfile(Path(name) / "tokenizer_config.json")  # noqa: PTH113 (never raises)


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith("gguf")
