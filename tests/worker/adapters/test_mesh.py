"""What keys, batches and standbys make of workers that list adapters."""

import asyncio
from types import SimpleNamespace

import pytest

from tokenloom import TokenloomError
from tokenloom.internal.routing.directory import Directory
from tokenloom.v1.model_pb2 import CAPABILITY_RESUME, Model
from tokenloom.v1.registry_pb2 import WORKER_STATE_READY, WatchResponse, Worker
from tokenloom_gateway.keys.models import AllowedModels
from tokenloom_gateway.store.batch_offer import offer_of
from tokenloom_worker.runtimes.native.standby.choice import StandbyChoice
from tokenloom_worker.runtimes.pipeline.served import adapter_id


def worker(id_, **fingerprints):
    models = [Model(names=["base"], capabilities=[CAPABILITY_RESUME])]
    for name, fingerprint in fingerprints.items():
        models.append(Model(names=[name], parent="base", model_fingerprint=fingerprint))
        models[-1].capabilities.append(CAPABILITY_RESUME)
    return Worker(id=id_, models=models, state=WORKER_STATE_READY, load={"max_running": 10})


def allowed(*names):
    directory = Directory()
    directory.take_snapshot("registry", WatchResponse(workers=[worker("w", sql="1", chat="2")]))
    return AllowedModels(names, directory), directory.models()


def test_a_key_hears_of_a_base_and_gets_it_by_default_only_if_it_may_use_it():
    with_base, models = allowed("sql", "base")
    without, _ = allowed("sql")

    assert (with_base.resolve(""), without.resolve("")) == ("base", "sql")
    assert [model.parent for model in with_base.among(models)] == ["", "base"]
    assert "base" not in str(without.workers([worker("w", sql="1")]))
    with pytest.raises(TokenloomError, match="is required; name one of: chat, sql"):
        allowed("sql", "chat")[0].resolve("")


def test_batches_for_a_base_and_its_adapters_share_their_workers_slots():
    workers = [worker("a", sql="1", rare="2"), worker("b", sql="1")]

    offer = offer_of(workers, SimpleNamespace(callers={}, demands_key=False))

    pools = [(pool.names, pool.generations, pool.embedding_calls) for pool in offer.pools]
    assert pools == [(["base", "", "sql"], 20, 16), (["rare"], 10, 8)]


def test_the_standby_is_the_replica_that_has_most_of_the_adapters():
    base, *adapters = worker("own", sql="1", chat="2").models
    replicas = [worker("bare"), worker("other", sql="8", chat="9"), worker("best", sql="1")]
    choice = StandbyChoice(base, adapters)
    channel = SimpleNamespace(unary_unary=lambda *_, **__: None, close=lambda: None)
    channel.unary_stream = channel.stream_stream = channel.unary_unary
    choice.peers = SimpleNamespace(replicas=lambda _: replicas, dial=lambda _: channel)

    assert asyncio.run(choice.find(draining=False)).worker.id == "best"
    assert [choice.lacks(adapter_id(model)) for model in (base, *adapters)] == [False, False, True]
