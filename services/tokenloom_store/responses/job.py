"""One background response, as the replica that runs it sees it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable

from tokenloom import TokenloomError
from tokenloom.internal.mesh.delivered import Delivered
from tokenloom.internal.mesh.mesh import CallHandle, Mesh
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.internal.rpc.callers import current_caller
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.store_pb2 import FollowResponseResponse as Page

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 3600  # for a mesh that is full, or has no worker
_RETRY_SECONDS = 1
_NO_WINDOW = 2**32 - 1
_PAGE_BYTES = 2**20


class Job:
    """Generates, and tries again after any transient failure. Its events wait to be saved."""

    def __init__(self, mesh: Mesh, owner: str, start: pb.Start, saved: Iterable[bytes]) -> None:
        self._mesh, self._owner, self._start = mesh, owner, start
        start.window = _NO_WINDOW
        self._delivered = Delivered()
        for page in saved:
            for event in Page.FromString(page).events:
                self._delivered.add(event)
        self.answered = asyncio.Event()  # the mesh has said something
        self._loop = asyncio.get_running_loop()
        self._arrived: deque[pb.Event] = deque()  # filled by the mesh's threads
        self._unsaved: deque[pb.Event] = deque()
        self._call: CallHandle | None = None
        self._retry_at: float | None = None
        self._progressed_at, self._waiting_for = time.monotonic(), ""
        self._begin()

    def refusal(self) -> TokenloomError | None:
        """The mesh's first answer, if that is a final failure. Call it before `advance`."""
        first = self._arrived[0] if self._arrived else pb.Event()
        is_final = first.HasField("failed") and not _is_transient(first.failed)
        return failures.from_proto(first.failed) if is_final else None

    def advance(self) -> None:
        now = time.monotonic()
        while self._arrived:
            event = self._arrived.popleft()
            if event.HasField("failed") and self._should_retry(event.failed, now):
                self._retry_at = now + _RETRY_SECONDS
            elif not (event.HasField("accepted") and self._delivered.accepted):
                self._delivered.add(event)
                self._unsaved.append(event)
                self._progressed_at = now
        if self._retry_at is not None and now >= self._retry_at:
            self._begin()

    def next_page(self) -> Page | None:
        """Its events stay unsaved until `saved` is called."""
        page, size_bytes = Page(), 0
        for event in self._unsaved:
            page.events.append(event)
            if event.HasField("finished") or event.HasField("failed"):
                page.ended_at = int(time.time())
            if (size_bytes := size_bytes + event.ByteSize()) > _PAGE_BYTES:
                break
        return page if page.events else None

    def saved(self, page: Page) -> None:
        for _ in page.events:
            self._unsaved.popleft()

    def stop(self) -> None:
        if self._call:
            self._call.cancel()

    def _begin(self) -> None:
        self._retry_at = None
        current_caller.set(self._owner)
        try:
            if not self._delivered.resumable:
                raise failures.broke_off(Reason.STORE_UNAVAILABLE.error("its store was lost"))
            self._call = self._mesh.start(self._delivered.continuing(self._start), self._take)
        except TokenloomError as error:
            self._take(pb.Event(failed=failures.to_proto(error)))

    def _take(self, event: pb.Event) -> None:
        event.id = 0
        self._arrived.append(event)
        if not self.answered.is_set():
            self._loop.call_soon_threadsafe(self.answered.set)

    def _should_retry(self, failed: pb.Failed, now: float) -> bool:
        if not (_is_transient(failed) and self._delivered.resumable):
            return False
        if failed.reason not in (self._waiting_for, Reason.OVERLOADED):
            self._waiting_for = failed.reason
            log.warning("request %s waits: %s", self._start.request_id, failed.message)
        return now < self._progressed_at + PATIENCE_SECONDS


def _is_transient(failed: pb.Failed) -> bool:
    # The gateway knew the model. A replica that has just started does not, if its workers are down.
    return failed.retryable or failed.reason == Reason.MODEL_NOT_FOUND
