"""What a batch survives. Each line's result comes exactly once."""

import json
import resource
import signal
from contextlib import closing

import openai
import psutil
import pytest

from harness import stored_mesh
from harness.cluster import TOKENLOOM, eventually, free_port
from harness.loads.batches import CHAT, create, ended, line, once, results, seeded, texts
from harness.loads.raw_http import MIB, connect, head, reply
from tests.support.upstreams.scripted_upstream import ScriptedUpstream

pytestmark = pytest.mark.slow

LINES = 240
INPUT = seeded(LINES, model="stub", max_tokens=4)


def check_exactly_once(client, batch, output):
    assert [row["custom_id"] for row in output] == [str(n) for n in range(LINES)]
    for n, text in texts(output)[::30]:
        direct = client.completions.create(
            model="stub", prompt=f"Line {n}", seed=int(n), max_tokens=4
        )
        assert text == direct.choices[0].text
    batch = ended(client, batch)
    assert batch.request_counts.to_dict() == {"total": LINES, "completed": LINES, "failed": 0}
    tokens = sum(row["response"]["body"]["usage"]["total_tokens"] for row in output)
    assert batch.usage.total_tokens == tokens


def test_the_command_rides_out_a_full_disk_and_the_loss_of_every_process(cluster, tmp_path):
    source, target, port = tmp_path / "in.jsonl", tmp_path / "out.jsonl", free_port()
    source.write_bytes(INPUT)
    mesh = stored_mesh.start(cluster, tmp_path / "store.sqlite", "--port", port)
    client, store = mesh.gateway.openai(), psutil.Process(mesh.stores[0].process.pid)
    form = b'--b\r\nContent-Disposition: form-data; name="%b"; filename="a"\r\n\r\n%b\r\n'
    body = form % (b"purpose", b"batch") + form % (b"file", b"x" * MIB) + b"--b--"
    headers = "content-type: multipart/form-data; boundary=b", f"content-length: {len(body)}"

    with cluster.brake(after=6, seconds=45):
        command = cluster.start([*TOKENLOOM, "batch", source, target, mesh.gateway.url])
        batch = client.batches.retrieve(command.logged(r"started (\w+)\n")[1])
        once(client, batch, lambda now: now.request_counts.completed)
        store.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        with pytest.raises(openai.APIStatusError, match="disk is full"):
            client.files.create(file=("a", b"x"), purpose="batch")
        store.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        with connect(port, head("POST", "/v1/files", *headers) + body[: MIB // 2]) as upload:
            mesh.stores[0].kill()
            mesh.restart()
            upload.sendall(body[MIB // 2 :])
            assert client.files.content(reply(upload)[1]["id"]).content == b"x" * MIB
        mesh.gateway.kill()
        mesh.workers[0].kill()
    # The new gateway has never heard of the model, and has another.
    other = cluster.worker("--model", "other")
    mesh.new_gateway()
    other.logged("registered with")
    cluster.worker("--model", "test/stub")

    assert command.wait() == 0 and "waiting for http://127.0.0.1" in command.log
    check_exactly_once(client, batch, list(map(json.loads, target.read_bytes().splitlines())))


def test_replicas_take_over_from_a_frozen_one_and_outlast_their_database(cluster, postgres):
    database = postgres.new_database()
    stores = [cluster.store(database) for _ in range(2)]
    cluster.worker("--model", "test/stub")
    first = cluster.gateway("--store", stores[0].address)
    with cluster.brake(after=6, seconds=45):
        batch = create(first.openai(), INPUT)
        done = once(first.openai(), batch, lambda now: now.request_counts.completed)
        stores[0].signal(signal.SIGSTOP)
        client = cluster.gateway("--store", stores[1].address).openai()
    with cluster.brake(seconds=0.1):
        once(
            client, batch, lambda now: now.request_counts.completed > done.request_counts.completed
        )
        stores[0].signal(signal.SIGCONT)
        postgres.crash()
    postgres.start()

    check_exactly_once(client, batch, results(client, batch)[0])
    assert "Traceback" not in stores[0].log + stores[1].log


def test_an_upstream_gets_no_priority_and_lines_that_wait_for_it_expire(batch_mesh):
    client, cluster = batch_mesh.client("ours"), batch_mesh.cluster
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    content = line("a", CHAT, model="outside", **chat) + line("b", CHAT, model="stub", **chat)
    with closing(ScriptedUpstream()) as upstream:
        worker = cluster.worker(
            "outside", "--upstream", upstream.url, command=[*TOKENLOOM, "worker"]
        )
        eventually(lambda: "outside" in [model.id for model in client.models.list()])
        assert ended(client, create(client, content, CHAT)).request_counts.completed == 2

    try:
        batch = create(client, content, CHAT, completion_window="4s")
        (answered,), (waited,) = results(client, batch)
    finally:
        worker.signal(signal.SIGTERM)
        eventually(lambda: "outside" not in [model.id for model in client.models.list()])

    assert (answered["custom_id"], waited["error"]["code"]) == ("b", "batch_expired")
    assert "of 4s ended, while the batch waited: " in waited["error"]["message"]
    batch = ended(client, batch)
    assert batch.status == "expired" and batch.expired_at
