"""A worker's calls to its standby."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import grpc

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub
from tokenloom.v1.model_pb2 import DescribeRequest
from tokenloom.v1.model_pb2_grpc import ModelServiceStub
from tokenloom.v1.registry_pb2 import Worker
from tokenloom.v1.worker_pb2 import StandByRequest, StandByResponse
from tokenloom.v1.worker_pb2_grpc import WorkerServiceStub
from tokenloom_worker.runtimes.native.standby.blocks import Export
from tokenloom_worker.runtimes.native.standby.wire import Part, in_messages, to_request
from tokenloom_worker.runtimes.pipeline.served import adapter_id

Result = TypeVar("Result")

# The standby answers between its steps, and a step of a large model's prefill is long.
_COPY_SECONDS = 30.0
_PROBE_AFTER_SECONDS, _PROBE_SECONDS = 1.0, 3.0
_COPY_THREADS, _PREFILL_THREADS = 8, 32


class StandbyLink:
    """Its calls raise TokenloomError. They run on threads, as do the copies and checksums."""

    def __init__(self, worker: Worker, channel: grpc.Channel) -> None:
        self.worker = worker
        self.adapter_ids = set(map(adapter_id, worker.models))
        self._channel = channel
        self._stand_by = WorkerServiceStub(channel).StandBy
        self._generate = GenerateServiceStub(channel).Generate
        self._describe = ModelServiceStub(channel).Describe
        self._copying = ThreadPoolExecutor(_COPY_THREADS, "copy")
        self._prefilling = ThreadPoolExecutor(_PREFILL_THREADS, "prefill")

    async def while_it_lives(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels `work` if the standby is frozen or unreachable. A busy standby answers probes."""
        task = asyncio.create_task(work)
        probe = partial(self._describe, DescribeRequest(), timeout=_PROBE_SECONDS)
        try:
            while not (await asyncio.wait([task], timeout=_PROBE_AFTER_SECONDS))[0]:
                await self._call(None, probe)
            await task
        finally:
            task.cancel()

    async def copy(self, header: StandByRequest, export: Export) -> StandByResponse:
        """Sends all messages at once, so that a busy standby takes them between two steps."""
        messages = in_messages(export)

        def send(parts: list[Part]) -> Callable[[], StandByResponse]:
            return lambda: self._stand_by(to_request(header, export, parts), timeout=_COPY_SECONDS)

        replies = await asyncio.gather(*(self._call(self._copying, send(m)) for m in messages))
        return StandByResponse(
            held_blocks=max(reply.held_blocks for reply in replies),
            resumable_blocks=max(reply.resumable_blocks for reply in replies),
            full=any(reply.full for reply in replies),
        )

    async def prefill(self, start: pb.Start) -> None:
        """Runs a generation that only reads its prompt, which leaves it in the standby's cache."""

        def run() -> None:
            for response in self._generate(iter([pb.GenerateRequest(id=1, start=start)])):
                for event in response.events:
                    if event.HasField("failed"):
                        raise failures.from_proto(event.failed)

        await self._call(self._prefilling, run)

    def close(self) -> None:
        self._channel.close()  # which ends the calls that the threads wait for
        for threads in (self._copying, self._prefilling):
            threads.shutdown(wait=False)

    async def _call(self, threads: ThreadPoolExecutor | None, call: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, call)
        except grpc.RpcError as error:
            raise failures.from_rpc(error, self.worker.address) from None
        except ValueError as error:  # how gRPC reports a channel that was closed under a new call
            raise Reason.UNREACHABLE.error(f"{self.worker.address}: {error}") from None
