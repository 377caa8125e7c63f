"""A worker's memory, in front of a backend that the test plays."""

import asyncio
import functools
from types import SimpleNamespace

from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.host.memory.recaller import Recaller
from tokenloom_worker.host.memory.records import Records

ACCEPTED = pb.Accepted(prompt_token_ids=[1, 2])


def on_a_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


class Worker:
    def __init__(self, **limits):
        self.recaller = Recaller(self._generate, "w", Records(**limits))

    def _generate(self, start, emit):
        grants = []
        self.generation = SimpleNamespace(
            start=start, emit=emit, grants=grants, grant=grants.append, cancel=lambda: None
        )
        return self.generation

    async def start(self, key, caller="a", window=1000, reconnected=False, **fields):
        """The handle, with the events that it has emitted."""
        events, self.generation = [], None
        recall = pb.Recall(key=key, reconnected=reconnected)
        start = pb.Start(recall=recall, caller=caller, window=window, **fields)
        handle = self.recaller.start(start, events.append)
        await asyncio.sleep(0)
        return handle, events

    async def answer(self, key, tokens, caller="a", **fields):
        """Writes those tokens, and loses its connection."""
        handle, _ = await self.start(key, caller, **fields)
        self.generation.emit(pb.Event(accepted=ACCEPTED))
        for token in tokens:
            self.generation.emit(pb.Event(delta=pb.Delta(token_ids=[token], text="x" * 100)))
        handle.cancel()

    async def recalled(self, key, caller="a"):
        handle, events = await self.start(key, caller, reconnected=True)
        handle.cancel()
        return tokens_in(events)


def tokens_in(events):
    return [token for event in events for token in event.delta.token_ids]


@on_a_loop
async def test_a_replay_keeps_to_its_credit_and_passes_on_the_rest():
    await (worker := Worker()).answer(b"k", range(10))
    handle, events = await worker.start(b"k", window=4, reconnected=True)
    assert tokens_in(events) == [0, 1, 2, 3] and not worker.generation.start.window
    handle.grant(9)

    assert tokens_in(events) == worker.generation.start.resume.token_ids == list(range(10))
    assert worker.generation.grants == [3] and all(event.recalled for event in events[1:])


@on_a_loop
async def test_a_key_is_its_callers_own():
    await (worker := Worker()).answer(b"k", [5])

    assert (await worker.recalled(b"k", "b"), await worker.recalled(b"k", "a")) == ([], [5])


@on_a_loop
async def test_the_caller_with_the_most_loses_its_oldest():
    await (worker := Worker(max_bytes=10_000)).answer(b"k", [5], "modest")
    for number in range(20):
        await worker.answer(b"%d" % number, range(10), "greedy")

    assert await worker.recalled(b"k", "modest") == [5]
    assert await worker.recalled(b"19", "greedy") and not await worker.recalled(b"0", "greedy")


@on_a_loop
async def test_a_record_expires():
    await (worker := Worker(keep_seconds=0)).answer(b"k", [5])
    await asyncio.sleep(0.01)

    assert await worker.recalled(b"k") == []


@on_a_loop
async def test_a_stalled_replay_cannot_keep_its_record():
    await (worker := Worker(max_bytes=3000)).answer(b"k", range(10))
    _, events = await worker.start(b"k", window=1, reconnected=True)
    await worker.start(b"other")

    assert events[-1].failed.reason == "worker_lost"  # on which the mesh resumes it


@on_a_loop
async def test_a_resume_through_another_gateway_keeps_the_record_up_to_there():
    await (worker := Worker()).answer(b"k", range(10))
    await worker.answer(b"k", [7], resume=pb.Resume(accepted=ACCEPTED, token_ids=[0, 1]))
    assert await worker.recalled(b"k") == [0, 1, 7]
    await worker.answer(b"k", [8], resume=pb.Resume(accepted=ACCEPTED, token_ids=[0, 9]))

    assert await worker.recalled(b"k") == []
