"""Models that load on demand, and models that cannot load."""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import TOKENLOOM, Cluster, eventually, free_port, run
from tests.support.serving import HI, Serve
from tokenloom import TokenloomError


@pytest.fixture(scope="module")
def serve(engine, tmp_path_factory):
    models = [
        engine.entry("lazy", "v1", idle_timeout=0.5),
        engine.entry("lazy-broken", "absent", idle_timeout="1h"),
        engine.entry("broken", "missing"),
    ]
    with Cluster() as cluster:
        top = {"mesh_token": "hush", "registry_port": free_port(), "database": "store.sqlite"}
        serve = Serve.start(cluster, tmp_path_factory.mktemp("serve"), models, **top)
        serve.models = models
        yield serve


def test_an_idle_model_is_listed_and_loads_for_a_request(serve):
    client = serve.cluster.client(serve.registry, token="hush")
    assert serve.names() == ["lazy", "lazy-broken"] and serve.get("/health").status_code == 200
    assert serve.listed("lazy") == ["idle"] and not serve.children()

    with ThreadPoolExecutor() as pool:
        over_http = pool.submit(serve.says, "lazy")
        tokens = pool.submit(client.tokenize, "Hi", model="lazy")
        assert client.chat("Hi", model="lazy").result().text == over_http.result() == "v1"
        # Only the real worker knows that its server cannot do this.
        assert tokens.exception().reason == "unsupported_operation"

    eventually(lambda: serve.listed("lazy") == ["idle"] and not serve.children())
    assert serve.get("/v1/models/lazy").status_code == 200


def test_a_model_that_cannot_load_gives_callers_the_cause(serve):
    replies = [serve.chat("broken"), serve.chat("lazy-broken")]

    for reply, model in zip(replies, ("missing", "absent"), strict=True):
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "load_failed")
        assert f"has no model '{model}'" in reply.text
    with pytest.raises(TokenloomError, match="has no model 'missing'"):
        serve.cluster.client(serve.grpc_address).embed("Hi", model="broken")
    serve.logged("broken is NOT served: .*has no model 'missing'")
    assert serve.listed("broken") == ["failed"]
    assert serve.get("/models/broken/health").status_code == 503


@pytest.mark.slow
def test_a_batch_waits_for_an_idle_model_and_ends_with_a_failed_loads_cause(serve):
    api, url = serve.openai(strict=False), "/v1/chat/completions"

    def result_of(model):
        body = {"model": model, "messages": HI}
        line = json.dumps({"custom_id": "1", "method": "POST", "url": url, "body": body})
        file = api.files.create(file=("lines.jsonl", line.encode()), purpose="batch")
        id_ = api.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h").id
        eventually(lambda: api.batches.retrieve(id_).status == "completed")
        batch = api.batches.retrieve(id_)
        return api.files.content(batch.output_file_id or batch.error_file_id).text

    with ThreadPoolExecutor() as pool:
        answer, failure = pool.map(result_of, ("lazy", "lazy-broken"))

    assert '"content":"v1"' in answer and "has no model 'absent'" in failure


@pytest.mark.slow
def test_no_request_is_lost_whenever_it_meets_the_stop(serve):
    for moment in ("unloading lazy", "leaving, with"):
        seen = serve.log.count(moment)
        serve.says("lazy")
        eventually(lambda: serve.log.count(moment) > seen)  # noqa: B023

        assert [serve.says("lazy") for _ in range(3)] == ["v1"] * 3


@pytest.mark.slow
def test_a_worker_joins_as_the_ready_message_says(serve, engine):
    command = serve.logged(r"same TOKENLOOM_MESH_TOKEN, can join with: tokenloom (.*)")[1]
    words = shlex.split(command.replace("MODEL", "third"))
    flags = ["--upstream", engine.url, "--tokenizer", "none"]

    worker = serve.cluster.start([*TOKENLOOM, *words, *flags], env={"TOKENLOOM_MESH_TOKEN": "hush"})

    eventually(lambda: serve.listed("third"))
    assert serve.says("third") == "third" and str(serve.top["registry_port"]) in command
    env = os.environ | {"TOKENLOOM_MESH_TOKEN": "hush"}
    assert run("drain", "third", "--registry", serve.registry, env=env).returncode == 0
    assert worker.wait() == 0
    eventually(lambda: serve.chat("third").status_code == 404)


@pytest.mark.slow
def test_a_reload_loads_no_idle_model_and_tries_a_failed_one_again(serve, engine):
    models = [engine.entry("lazy", "v2", idle_timeout=0.5), serve.models[2]]
    eventually(lambda: serve.listed("lazy") == ["idle"])
    loads = serve.log.count("loading lazy for")

    status, output = serve.reload(models)

    assert status == 1 and "the rest is applied, but broken still cannot be loaded" in output
    assert "lazy is ready" not in output and serve.log.count("loading lazy for") == loads
    assert serve.chat("lazy-broken").status_code == 404 and serve.says("lazy") == "v2"
    engine.listing.body["data"].append({"id": "missing"})
    assert serve.reload(models)[0] == 0
    assert serve.says("broken") == "missing"

    before = serve.listed("broken", "id")
    assert serve.reload([engine.entry("lazy", "v2"), models[1] | {"idle_timeout": "1h"}])[0] == 0
    assert serve.listed("broken", "id") == before
    eventually(lambda: serve.listed("lazy") == ["ready"])
