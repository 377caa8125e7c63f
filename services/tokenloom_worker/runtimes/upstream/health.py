"""Waits for the upstream, and then keeps asking whether the upstream is still there."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom_service.process import ServiceError
from tokenloom_worker.runtimes.upstream import discovery
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.ids.choice import TokenizerChoice
from tokenloom_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1
_LIST_SECONDS = 3
_DESCRIBE_SECONDS = 30
_SILENT_PROBES = 3  # in a row, after which nothing more is expected of live requests
_MISCONFIGURED = (Reason.UPSTREAM_UNAUTHORIZED, Reason.UPSTREAM_NOT_FOUND, Reason.UPSTREAM_REFUSED)


async def await_upstream(
    connection: Connection, settings: WorkerSettings, choice: TokenizerChoice
) -> Upstream:
    """Waits while the upstream is down or loading. Other faults are a ServiceError."""
    told = ""
    while True:
        try:
            async with asyncio.timeout(_DESCRIBE_SECONDS):
                # If `serve` was given several models, a server's only model cannot stand for all.
                by_name = settings.neighbours > 1
                listed = await discovery.find_model(connection, settings.model, by_name)
                upstream = await discovery.describe(connection, listed, settings)
            await choice.choose(upstream)
            return upstream
        except TimeoutError:
            cause = f"{connection.name} does not answer"
        except TokenloomError as error:
            if error.reason in _MISCONFIGURED:
                hint = ". --upstream must be the root of OpenAI's API, which ends in /v1"
                wrong_key = error.reason == Reason.UPSTREAM_UNAUTHORIZED
                raise ServiceError(f"{error}{'' if wrong_key else hint}") from None
            cause = error.message
        if cause != told:
            log.warning("waiting, and will keep trying: %s", told := cause)
        await asyncio.sleep(_PAUSE_SECONDS)


class Health:
    """`on_fault` is told of each failed probe, and whether the upstream counts as frozen."""

    def __init__(
        self,
        connection: Connection,
        upstream: Upstream,
        settings: WorkerSettings,
        choice: TokenizerChoice,
        on_fault: Callable[[bool], None],
        is_busy: Callable[[], bool],
    ) -> None:
        self.upstream = upstream
        self.choice = choice
        self.why_unhealthy = ""
        self.chunks = 0  # read from any stream: a sign of life from a server that is too busy
        self._connection = connection
        self._settings = settings
        self._on_fault = on_fault
        self._is_busy = is_busy  # some servers answer one request at a time
        self._has_failed = False  # a request has failed since the last answer to a probe
        # If the upstream drops our model, another listed model must not take the name over.
        self._by_name = discovery.is_named(upstream.listed, settings.model)
        self._silent_probes = 0
        self._probe_now = asyncio.Event()
        self._next_probe_done = asyncio.Event()

    def note_failure(self) -> None:
        """A request has failed, so the next probe comes at once."""
        self._has_failed = True
        self._probe_now.set()

    async def is_down(self) -> bool:
        """For a request that has just failed."""
        if not self.why_unhealthy:
            self.note_failure()
            await self._next_probe_done.wait()
        return bool(self.why_unhealthy)

    async def watch(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._probe_now.wait(), _PAUSE_SECONDS)
            self._probe_now.clear()
            done, self._next_probe_done = self._next_probe_done, asyncio.Event()
            before, self.why_unhealthy = self.why_unhealthy, await self._probe()
            done.set()
            if self.why_unhealthy:
                if self.why_unhealthy != before:
                    log.warning("unhealthy, and will keep trying: %s", self.why_unhealthy)
                silent = self._silent_probes >= _SILENT_PROBES
                self._on_fault(silent and self.upstream.engine.lists_while_busy)
            elif before:
                log.info("healthy again: %s is back", self._connection.name)

    async def _probe(self) -> str:
        chunks, silent_probes, self._silent_probes = self.chunks, self._silent_probes, 0
        try:
            async with asyncio.timeout(_LIST_SECONDS) as limit:
                name, last = self._settings.model, self.upstream.listed
                listed = await discovery.find_model(self._connection, name, self._by_name, last)
                self._has_failed = False
                if not self.why_unhealthy and listed == last:
                    return ""
                # The upstream may have been restarted, and with another model.
                limit.reschedule(asyncio.get_running_loop().time() + _DESCRIBE_SECONDS)
                if self.choice.chosen and not self.why_unhealthy:
                    self.why_unhealthy = (
                        f"{self._connection.name} has changed, and is being checked"
                    )
                upstream = await discovery.describe(self._connection, listed, self._settings)
            await self.choice.choose(upstream)
            self.upstream = upstream
        except TimeoutError:
            patient = not (self.upstream.engine.lists_while_busy or self._has_failed)
            if self.chunks == chunks and not (patient and self._is_busy()):
                self._silent_probes = silent_probes + 1
                return f"{self._connection.name} has not answered for {_LIST_SECONDS} s"
            if self.choice.chosen:  # no ids go to an engine that has not been checked again
                return self.why_unhealthy
        except TokenloomError as error:
            return self.why_unhealthy if error.reason == Reason.OVERLOADED else error.message
        except ServiceError as error:
            return str(error)
        return ""
