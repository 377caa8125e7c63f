"""What a stored or background response survives, and how the store fails."""

import resource
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest

from harness import stored_mesh
from harness.cluster import TOKENLOOM, Gateway, eventually, free_port
from harness.models.vocabulary import byte_ids
from harness.stored_mesh import ended

SHORT = {"model": "stub", "input": "Hi", "max_output_tokens": 8}
LETTERS = dict.fromkeys(byte_ids("abcdefghijklmnop"), 30)  # so that each token is an event
LONG = SHORT | {"max_output_tokens": 200, "extra_body": {"seed": 5, "logit_bias": LETTERS}}
QUICKLY = "import tokenloom_gateway.store.client as c; c.PATIENCE_SECONDS = 0.5"


def texts(events):
    return [event.delta for event in events if event.type == "response.output_text.delta"]


@pytest.mark.slow
def test_a_background_response_survives_the_loss_of_every_process(cluster, database):
    mesh = stored_mesh.start(cluster, database)
    client = mesh.gateway.openai()
    expected = client.responses.create(**LONG)
    with cluster.brake(after=20):
        stream = client.responses.create(**LONG, background=True, stream=True)
        seen = [next(stream) for _ in range(12)]
        for service in (mesh.gateway, mesh.stores[0], mesh.workers[0]):
            service.kill()
    mesh.restart()
    cluster.worker("--model", "test/stub")
    client = mesh.new_gateway().openai()

    seen += client.responses.retrieve(seen[0].response.id, stream=True, starting_after=11)

    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert "".join(texts(seen)) == seen[-1].response.output_text == expected.output_text
    assert seen[-1].response.usage.output_tokens == 200
    assert client.responses.retrieve(expected.id) == expected


@pytest.mark.slow
def test_a_frozen_replica_is_taken_over_and_adds_nothing_when_it_wakes(cluster, postgres):
    mesh = stored_mesh.start(cluster, postgres.new_database(), stores=2)
    client = mesh.gateway.openai()
    expected = client.responses.create(**LONG)
    with cluster.brake(after=20):
        stream = client.responses.create(**LONG, background=True, stream=True)
        seen = [next(stream) for _ in range(12)]
        mesh.stores[0].signal(signal.SIGSTOP)
        seen += [next(stream) for _ in range(20)]
        mesh.stores[0].signal(signal.SIGCONT)
        seen += [next(stream) for _ in range(3)]
    seen += stream

    assert "".join(texts(seen)) == expected.output_text
    assert list(client.responses.retrieve(seen[0].response.id, stream=True)) == seen


@pytest.mark.slow
def test_a_lost_database_is_named_and_loses_nothing(cluster, postgres):
    store = cluster.store(postgres.new_database())
    cluster.worker("--model", "test/stub")
    client = cluster.gateway("--store", store.address, setup=QUICKLY).openai()
    kept = client.responses.create(**LONG)
    with cluster.brake(after=10):
        running = client.responses.create(**LONG, background=True)
        postgres.crash()
    try:
        with pytest.raises(openai.InternalServerError, match=r"cannot be stored.*its database"):
            client.responses.create(**SHORT)
        assert client.responses.create(**SHORT, store=False).output_text
    finally:
        postgres.start()

    assert client.responses.retrieve(kept.id) == kept
    assert ended(client, running.id).output_text == kept.output_text
    assert "cannot use the database postgresql://127.0.0.1" in store.log


def test_a_full_disk_and_a_dead_store_are_named_and_lose_nothing(cluster, tmp_path):
    port, database = free_port(), tmp_path / "store.sqlite"
    store = cluster.store(database, port=port)
    cluster.worker("--model", "test/stub")
    client = cluster.gateway("--store", store.address, setup=QUICKLY).openai()
    process, kept = psutil.Process(store.process.pid), []
    largest = max(path.stat().st_size for path in tmp_path.iterdir())
    process.rlimit(resource.RLIMIT_FSIZE, (largest + 200_000, resource.RLIM_INFINITY))

    with pytest.raises(openai.APIStatusError, match="disk is full") as refusal:
        for _ in range(100):
            kept.append(client.responses.create(**SHORT, metadata={"pad": "x" * 20_000}))
    assert refusal.value.status_code == 507 and kept
    with pytest.raises(openai.APIError, match=r'disk is full.*"store": false'):
        list(client.responses.create(**SHORT, metadata={"pad": "x" * 20_000}, stream=True))
    assert client.responses.retrieve(kept[0].id) == kept[0]
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    kept.append(client.responses.create(**SHORT))

    store.kill()
    with pytest.raises(openai.InternalServerError, match=r"the store: .*nothing is listening"):
        client.responses.create(**SHORT)
    assert client.responses.create(**SHORT, store=False).output_text
    with ThreadPoolExecutor() as threads:  # a stream that has begun waits for the store
        streamed = threads.submit(list, client.responses.create(**SHORT, stream=True))
        cluster.store(database, port=port)
        kept.append(streamed.result()[-1].response)
    assert [client.responses.retrieve(response.id) for response in kept] == kept

    database.unlink()
    with pytest.raises(openai.InternalServerError, match="its database"):
        client.responses.create(**SHORT)


@pytest.mark.slow
def test_serve_stores_with_no_set_up_and_forgets_after_the_retention(
    cluster, tmp_path, tiny_checkpoint
):
    flags = ["--port", 0, "--grpc-port", 0, "--retention", "3s"]
    command = [*TOKENLOOM, "serve", tiny_checkpoint, *flags]
    serve = cluster.start(command, Gateway, env={"XDG_DATA_HOME": str(tmp_path)})
    database = serve.logged(r"kept for 3s in (\S+)")[1]
    client = serve.openai()

    response = client.responses.create(**SHORT | {"model": "tiny"})

    def rows():
        with closing(sqlite3.connect(database)) as connection:
            return connection.execute("SELECT id FROM tokenloom_responses").fetchall()

    assert database == str(tmp_path / "tokenloom" / "store.sqlite") and rows() == [(response.id,)]
    eventually(lambda: not rows())
    with pytest.raises(openai.NotFoundError, match="expired"):
        client.responses.retrieve(response.id)
