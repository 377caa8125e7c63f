"""When adapters enter and leave memory."""

import asyncio
import threading
import weakref
from types import SimpleNamespace

import pytest

from tokenloom import TokenloomError
from tokenloom.v1.model_pb2 import Model
from tokenloom_service.findings import Fault, Finding
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.runtime import TICK_SECONDS
from tokenloom_worker.loading.loaded import LoadedModel, ServedAdapter
from tokenloom_worker.runtimes.native.adapters import IDLE_SECONDS, MAX_IDLE_BYTES, Adapters


class Weights:
    def __init__(self, _):
        pass


def adapters_of(read=dict, size=1, available_bytes=2**40):
    unused = dict.fromkeys(["info", "tokenizer", "chat_format", "engine", "on_gpu"])
    model = LoadedModel(
        backend=SimpleNamespace(adapters=SimpleNamespace(load=Weights)),
        adapters=[ServedAdapter(Model(names=[name]), size, read) for name in "abcde"],
        non_finite=Finding("", ""),
        **unused,
    )
    return Adapters(model, available_bytes)


async def use(adapters, name):
    adapters.hold(adapter := adapters.named(name))
    try:
        return weakref.ref(await adapters.weights(adapter, Owner(name)))
    finally:
        adapters.release(adapter)


def names(adapters):
    return "".join(adapter.model.info.names[0] for adapter in adapters.loaded)


def test_an_idle_adapter_leaves_and_one_in_use_stays():
    async def scenario():
        adapters = adapters_of()
        adapters.hold(adapters.named("b"))
        first, same, held = await asyncio.gather(*(use(adapters, name) for name in "aab"))
        assert first() is same() is not None

        for _ in range(round(IDLE_SECONDS / TICK_SECONDS)):
            assert names(adapters) == "ab"
            adapters.tick()

        await asyncio.sleep(0)
        assert names(adapters) == "b" and held() and not first()
        assert (await use(adapters, "a"))()

    asyncio.run(scenario())


def test_the_longest_idle_makes_room():
    async def scenario():
        adapters = adapters_of(size=MAX_IDLE_BYTES // 2)
        for name in "abac":
            await use(adapters, name)
        return names(adapters)

    assert asyncio.run(scenario()) == "ac"


def test_one_caller_cannot_fill_the_memory_or_lock_another_out():
    async def scenario():
        adapters = adapters_of(available_bytes=8)  # for two, and one more

        async def start(name, caller):
            adapters.hold(adapter := adapters.named(name))
            await adapters.weights(adapter, Owner(caller))

        await use(adapters, "e")
        await start("a", "greedy")
        await start("b", "greedy")
        assert names(adapters) == "ab"  # the idle one made room
        with pytest.raises(TokenloomError, match="adapter c does not fit") as caught:
            await start("c", "greedy")
        assert caught.value.reason == "overloaded"
        await start("d", "modest")
        with pytest.raises(TokenloomError, match="adapter e does not fit"):
            await start("e", "late")
        assert names(adapters) == "abd"

    asyncio.run(scenario())


def test_a_slow_load_holds_no_other_up_and_outlasts_a_caller_who_leaves():
    async def scenario():
        gates = [gate := threading.Event()]
        adapters = adapters_of(lambda: gates and gates.pop().wait(60))
        leaving, staying = (asyncio.create_task(use(adapters, "a")) for _ in range(2))
        while gates:
            await asyncio.sleep(0.001)

        assert (await use(adapters, "b"))() and not staying.done()
        leaving.cancel()
        gate.set()
        assert (await staying)()

    asyncio.run(scenario())


def test_a_failed_load_names_its_cause_and_is_tried_again():
    faults = [Fault("files", "the disk has gone", "Mend it.")]

    def read():
        if faults:
            raise faults.pop()

    async def scenario():
        adapters = adapters_of(read)
        with pytest.raises(TokenloomError, match="adapter a cannot be loaded: the disk") as caught:
            await use(adapters, "a")
        assert caught.value.reason == "adapter_unavailable" and not names(adapters)
        assert (await use(adapters, "a"))()

    asyncio.run(scenario())
