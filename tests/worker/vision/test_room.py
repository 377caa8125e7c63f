"""The bound on features that wait for the engine."""

import asyncio

from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.fairness import Owner
from tokenloom_worker.runtimes.native.images.room import Room


def test_a_caller_fills_only_its_share_and_all_wait_once_the_room_is_full():
    room, sequences, admitted = Room(400), {}, []

    async def reserve(name, size):
        owner = Owner(name[0], name)
        sequences[name] = Sequence([1], SamplingParams(max_tokens=1), credit=1, owner=owner)
        await room.reserve(sequences[name], size)
        admitted.append(name)

    async def after_releasing(*names):
        for name in names:
            room.release(sequences[name])
        before = len(admitted)
        await asyncio.sleep(0)
        return admitted[before:]

    async def run():
        sizes = {"a1": 60, "a2": 60, "a3": 1, "b": 9999, "c": 100, "d": 100, "e": 100, "f": 100}
        tasks = [asyncio.create_task(reserve(*own)) for own in sizes.items()]
        assert await after_releasing() == ["a1", "b", "c", "d"]
        assert await after_releasing("a1") == ["a2", "a3"]
        assert await after_releasing("e", "b") == ["f"]
        assert sum(not task.done() for task in tasks) == 1

    asyncio.run(run())
