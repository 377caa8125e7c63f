import asyncio
import pickle
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenloom
from harness.cluster import Cluster, eventually, free_port, idle, load_of
from harness.models.vocabulary import ID
from harness.stub_worker import script
from tokenloom import TokenloomError


@pytest.fixture(params=["registry", "gateway"])
def address(mesh, request):
    return mesh.registry if request.param == "registry" else mesh.gateway.grpc_address


def test_streaming_a_chat(address, mesh):
    with tokenloom.Client(address) as client:
        generation = client.chat(script([ID["▁red"], ID["▁blue"]]))
        texts, result = [delta.text for delta in generation], generation.result()

        assert texts == ["red", " blue", ""]
        assert (result.text, result.finish_reason) == ("red blue", "end_token")
        assert result.usage.completion_tokens == len(result.token_ids) == 3
        assert generation.accepted.worker_address == mesh.worker.address
        assert client.models() == [client.describe("stub")]
        assert [worker.address for worker in client.workers()] == [mesh.worker.address]


def test_one_async_client_serves_several_threads_with_a_loop_each(address, mesh):
    client = tokenloom.AsyncClient(address)

    async def ask():
        assert await client.tokenize("Hi") == mesh.client.tokenize("Hi")
        generation = await client.complete("Hi", seed=1, max_tokens=200)
        return "".join([delta.text async for delta in generation])

    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: asyncio.run(ask()), range(8)))
    asyncio.run(client.close())

    assert texts == {mesh.client.complete("Hi", seed=1, max_tokens=200).result().text}


def test_errors_name_their_cause(address):
    with tokenloom.Client(address) as client:
        with pytest.raises(TokenloomError) as invalid:
            client.chat("Hi", top_p=2)
        with pytest.raises(TokenloomError, match="test/stub") as unknown:
            client.chat("Hi", model="other")
        with pytest.raises(TokenloomError, match=r"messages\[0\]"):
            client.chat([{"role": "user", "text": "Hi"}])
        with pytest.raises(TokenloomError, match="larger than the limit"):
            client.complete("x" * 9 * 2**20)
        with pytest.raises(TypeError, match="temprature"):
            client.chat("Hi", temprature=0)

    error = pickle.loads(pickle.dumps(invalid.value))
    assert (error.code.name, error.field, error.retryable) == ("INVALID_ARGUMENT", "top_p", False)
    assert unknown.value.reason == "model_not_found"


def test_an_absent_registry_is_named_with_its_status():
    address = f"127.0.0.1:{free_port()}"
    with tokenloom.Client(address) as client, pytest.raises(TokenloomError) as failure:
        client.chat("Hi")

    assert f"{address}: UNAVAILABLE" in failure.value.message


def test_update(mesh):
    generation = mesh.client.complete("Hi", max_tokens=4000)
    with pytest.raises(TokenloomError, match="temperature"):
        generation.update(temperature=-1)

    position = generation.update(logit_bias={ID["HA"]: 100}, stop="HAHAHAHA")

    result = generation.result()
    assert set(result.token_ids[position:]) == {ID["HA"]}
    assert (result.finish_reason, result.stop) == ("stop_string", "HAHAHAHA")
    with pytest.raises(TokenloomError, match="ended"):
        generation.update(temperature=0)


def test_dropping_leaving_and_closing_all_cancel(mesh):
    threads = set(threading.enumerate())
    client = tokenloom.Client(mesh.registry)
    for _ in client.complete("Hi"):
        break
    with client.complete("Hi") as left:
        next(left)
    eventually(lambda: idle(client))
    open_at_close = client.complete("Hi")
    eventually(lambda: load_of(client, "paused") == 1)

    client.close()

    for generation in (left, open_at_close):
        with pytest.raises(TokenloomError, match="cancelled"):
            generation.result()
    eventually(lambda: idle(mesh.client))
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_work_goes_to_the_least_loaded_after_cancellations_and_failures(cluster):
    workers = cluster.workers(2, "--max-running", 2)
    client, other = cluster.client(), cluster.client()
    eventually(lambda: len(client.workers()) == len(other.workers()) == 2)

    def place(count, prompt="Hi"):
        held = [client.complete(prompt) for _ in range(count)]
        return held, Counter(generation.accepted.worker_address for generation in held)

    def release(held):
        """Sees them reported first, so that the idle report is not one from before them."""
        eventually(lambda: load_of(client, "paused") == len(held))
        for generation in held:
            generation.cancel()
        eventually(lambda: idle(client))

    for _ in range(20):
        client.complete("Hi").cancel()
        with pytest.raises(TokenloomError):
            client.complete(script(fault="nan")).result()
    release(place(4)[0])
    for prompt in ("Hi", "a prefix that is worth following " * 9):
        held, counts = place(4, prompt)
        assert counts == {worker.address: 2 for worker in workers}
        release(held)

    theirs = other.complete("Hi")
    eventually(lambda: load_of(client, "paused") == 1)
    assert theirs.accepted.worker_address not in place(1)[1]


def test_models_are_kept_apart(cluster):
    for name in ("a/checkpoint", "b/checkpoint"):
        cluster.worker("--model", name)
    client = cluster.client()
    eventually(lambda: len(client.models()) == 2)

    assert client.chat("Hi", model="b/checkpoint").accepted.model == "b/checkpoint"
    for vague in (None, "checkpoint"):
        with pytest.raises(TokenloomError, match="a/checkpoint, b/checkpoint"):
            client.chat("Hi", model=vague)


def test_proxy_variables_capture_no_mesh_traffic():
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], url)
        with Cluster(env=env | {"no_proxy": "", "NO_PROXY": "", "no_grpc_proxy": ""}) as cluster:
            cluster.worker()
            assert cluster.gateway().post("/v1/completions", {"prompt": "Hi"}).status_code == 200

        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_editing_a_listing_does_not_disturb_routing(mesh):
    with tokenloom.Client(mesh.registry) as client:
        client.workers()[0].Clear()
        client.describe().Clear()

        assert client.complete("Hi", model="stub", max_tokens=1).result().token_ids


def test_a_huge_chat_is_cut_as_a_short_one_is(mesh):
    def kept(words):
        generation = mesh.client.chat("red " * words, truncate_prompt_tokens=50, max_tokens=1)
        return generation.accepted.prompt_token_ids

    assert kept(100_000) == kept(100) and len(kept(100)) == 50


@pytest.mark.parametrize("option", [{"truncate_prompt_tokens": 2}, {"tools": [{"name": "f"}]}])
def test_tokenize_refuses_what_would_change_the_ids(mesh, option):
    with pytest.raises(TokenloomError) as refusal:
        mesh.client.tokenize("Hi there", **option)

    assert [refusal.value.field] == list(option)


def test_tokenize_and_embed_keep_to_their_timeout(cluster):
    worker, client = cluster.worker(), cluster.client()
    eventually(client.workers)
    assert client.tokenize("Hi", timeout=float("inf")) == client.tokenize("Hi")

    async def tokenize_async():
        async with tokenloom.AsyncClient(cluster.addresses) as async_client:
            await async_client.tokenize("Hi", timeout=1e-6)

    with pytest.raises(TokenloomError, match="within its timeout"):
        asyncio.run(tokenize_async())
    worker.signal(signal.SIGSTOP)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        unanswered = cluster.client(f"127.0.0.1:{silent.getsockname()[1]}")
        for call in (client.tokenize, client.embed, unanswered.embed):
            with pytest.raises(TokenloomError) as failure:
                call("Hi", timeout=0.05)
            assert (failure.value.reason, failure.value.retryable) == ("deadline_exceeded", False)


def test_a_call_past_its_deadline_fails_however_quick_the_worker(mesh):
    mesh.client.tokenize("Hi")  # so that the connection is open

    for _ in range(50):
        with pytest.raises(TokenloomError, match="within its timeout"):
            mesh.client.tokenize("Hi", timeout=1e-9)


@pytest.mark.parametrize(("timeout", "status"), [(60, 200), (1e-6, 504), (0, 400)])
def test_embeddings_over_http_have_a_timeout(mesh, timeout, status):
    reply = mesh.gateway.post("/v1/embeddings", {"input": "Hi", "timeout": timeout})

    assert reply.status_code == status


@pytest.mark.parametrize(("inputs", "field"), [(["pear", ""], "inputs[1]"), ([], "inputs")])
def test_a_refused_embedding_is_named_as_the_caller_named_it(mesh, inputs, field):
    with pytest.raises(TokenloomError) as refusal:
        mesh.client.embed(inputs)
    over_http = mesh.gateway.post("/v1/embeddings", {"input": inputs}).json()["error"]

    assert refusal.value.field == field
    assert over_http["param"] == field.replace("inputs", "input")
