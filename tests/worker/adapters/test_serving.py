"""Two real workers with the same adapters, behind a gateway."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import torch

from harness.cluster import TOKENLOOM, Cluster, eventually
from harness.loads.streams import RawStream
from harness.models.adapters import listed, random_lora, trained_lora
from harness.models.checkpoints import save_checkpoint, tiny_model
from tokenloom.v1.generate_pb2 import GenerationSpec

pytestmark = pytest.mark.slow

PROMPT = [1, *(40 + index * 7 % 53 for index in range(69))]
CONFIGS = {"sql": {}, "chat": {"target_modules": "all-linear", "r": 16}, "late": {"r": 2}}
SPARE = [f"spare{number}" for number in range(100)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("fleet"), tiny_model(max_position_embeddings=512)
    peft = {n: trained_lora(folder / n, model, len(n), **config) for n, config in CONFIGS.items()}
    wild = random_lora(folder / "wild", model, spread=1e30)
    adapters = {n: folder / n for n in CONFIGS} | dict.fromkeys(SPARE, folder / "sql")
    command = [*TOKENLOOM, "worker", str(save_checkpoint(folder / "base", model)), "--threads", "1"]
    with Cluster() as cluster:
        flags = ["--name", "base", "--engine", "tuned", "--adapters", listed(**adapters, wild=wild)]
        workers = {w.address: w for w in cluster.workers(2, *flags, command=command)}
        gateway, client = cluster.gateway(), cluster.client()
        eventually(lambda: len(client.workers()) == len(gateway.workers()) == 2)
        yield SimpleNamespace(
            folder=folder,
            oracles=peft | {"base": model},
            workers=workers,
            gateway=gateway,
            openai=gateway.openai(),
            client=client,
            outsider=cluster.client(gateway.grpc_address),
        )


def greedy(model, tokens):
    ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=tokens, eos_token_id=None)
    return ids[0, len(PROMPT) :].tolist()


def test_each_is_listed_with_its_parent_and_the_base_is_the_default(fleet):
    parents = {entry.id: entry.parent for entry in fleet.openai.models.list()}

    assert parents == {"base": None} | dict.fromkeys([*CONFIGS, *SPARE, "wild"], "base")
    assert next(iter(parents)) == "base" and fleet.openai.models.retrieve("sql").parent == "base"
    assert fleet.client.complete(PROMPT, max_tokens=1).accepted.model == "base"
    body = {"inputs": "Hi", "parameters": {"adapter_id": "sql", "max_new_tokens": 1}}
    assert fleet.gateway.post("/generate", body).status_code == 200
    with pytest.raises(openai.NotFoundError, match="and 85 more"):
        fleet.openai.completions.create(model="nobody", prompt="Hi")


def test_mixed_streams_write_what_peft_does_and_share_no_blocks(fleet):
    names, options = ["base", "sql", "chat"], {"temperature": 0, "ignore_eos": True}

    def complete(name, tokens):
        return fleet.client.complete(
            PROMPT, model=name, max_tokens=tokens, cache_salt="s", **options
        )

    firsts = [complete(name, 1).result() for name in names]
    # One at a time, since under load a request may go to the replica without its prefix.
    seconds = [complete(name, 1).result() for name in names]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda name: complete(name, 60).result(), names * 2))

    assert [result.usage.cached_tokens for result in firsts] == [0, 0, 0]
    assert [result.usage.cached_tokens for result in seconds] == [64, 64, 64]
    expected = [greedy(fleet.oracles[name], 60) for name in names]
    assert [result.token_ids for result in results] == expected * 2
    assert len(set(map(tuple, expected))) == 3


def test_two_names_for_the_same_weights_share_no_blocks(fleet):
    with RawStream(next(iter(fleet.workers))) as stream:
        cached = []
        for number, name in enumerate([SPARE[-1], SPARE[-2], SPARE[-1]], 1):
            ids, options = {"ids": PROMPT}, {"max_tokens": 1}
            stream.start(
                number, GenerationSpec(model=name, prompt_token_ids=ids, parameters=options)
            )
            cached.append(stream.until(number)[-1].finished.usage.cached_tokens)

    assert cached == [0, 0, 64]


def test_embeddings_and_logprobs_are_the_adapters(fleet):
    output = fleet.oracles["chat"](torch.tensor([PROMPT]), output_hidden_states=True)
    mean = output.hidden_states[-1][0].mean(0)

    fleet.openai.embeddings.create(model="base", input=[PROMPT], encoding_format="float")
    embedded = fleet.openai.embeddings.create(model="chat", input=[PROMPT], encoding_format="float")
    body = {"model": "chat", "prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    scored = fleet.gateway.post("/v1/completions", body).json()["choices"][0]["logprobs"]

    assert embedded.model == "chat"
    np.testing.assert_allclose(embedded.data[0].embedding, mean / mean.norm(), atol=1e-4)
    expected = output.logits[0].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    np.testing.assert_allclose(scored["token_logprobs"][1:], expected, atol=1e-3)


def test_one_that_overflows_fails_by_name(fleet):
    with pytest.raises(openai.InternalServerError, match="with the adapter wild"):
        fleet.openai.completions.create(model="wild", prompt="Hi")
    with pytest.raises(openai.InternalServerError, match="with the adapter wild"):
        fleet.openai.embeddings.create(model="wild", input="Hi")


def test_requests_go_to_the_worker_that_has_the_adapter_loaded(fleet):
    def loaded():
        return sum(len(worker.load.loaded_adapters) for worker in fleet.client.workers())

    def worker_of(name):
        (generation := fleet.client.complete("Hi", model=name, max_tokens=1)).result()
        return generation.accepted.worker_address

    homes = [worker_of(name) for name in SPARE[:30]]
    eventually(lambda: loaded() >= 30)

    assert set(homes) == set(fleet.workers)
    assert [worker_of(name) for name in SPARE[1:30]] == homes[1:]
    outside = fleet.outsider.workers()
    assert outside and not any(worker.load.loaded_adapters for worker in outside)


def test_a_stream_fails_over_exactly_although_its_files_were_overwritten(fleet):
    """The last test, as it kills a worker. The survivor has never loaded the adapter."""
    options = {"model": "late", "seed": 5, "temperature": 1, "max_tokens": 400, "logprobs": 0}
    undisturbed = fleet.client.complete(PROMPT, ignore_eos=True, **options)
    expected = undisturbed.result()
    random_lora(fleet.folder / "late", fleet.oracles["base"], seed=9)
    generation = fleet.client.complete(PROMPT, ignore_eos=True, **options)
    next(generation)  # its credit ends before its answer does
    assert generation.accepted.worker_address == undisturbed.accepted.worker_address

    fleet.workers[generation.accepted.worker_address].kill()

    result = generation.result()
    assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
    assert generation.moves and not result.inexact
