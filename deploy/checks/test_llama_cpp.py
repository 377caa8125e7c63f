"""llama.cpp beside its worker, under compose and in the chart's pods."""

import json
import os
import shutil
import subprocess
from contextlib import closing

import httpx2
import pytest

from deploy.checks.chat import answer, chat, text_of
from deploy.checks.pods import Pods
from deploy.checks.project import Project
from harness.cluster import DIRECT, eventually
from tests.support.deployments import chart_objects, compose_services, documented_override
from tests.support.upstreams.gguf_model import smollm_gguf

pytestmark = pytest.mark.timeout(1800)

KEY = "compose-key"
LLAMA_CPP = "docker-compose.llama-cpp.yml"
ARGUMENTS = ["--offline", "--ctx-size", "1024"]
COUNT = {"role": "user", "content": "Count from 1 to 100."}
LONG = {"messages": [COUNT], "max_tokens": 150, "ignore_eos": True}

# The default model's files are in the cache volume, so that no container needs the hub.
_OFFLINE = """
services:
  worker: &offline
    image: {image}
    environment: {{ HF_HUB_OFFLINE: "1" }}
  worker-2: *offline
"""


@pytest.fixture(scope="module")
def default(engine):
    """The services that the compose file has with no settings."""
    services = compose_services(os.devnull, LLAMA_CPP)
    engine.require_image(services["engine"]["image"])
    return services


@pytest.fixture(scope="module")
def files(default, models, tmp_path_factory):
    """A hub cache in which a smaller model has the default model's names, and that model's GGUF."""
    folder, commit = tmp_path_factory.mktemp("files"), "0" * 40
    names = default["worker"]["environment"]

    def snapshot(name):
        repository = folder / "huggingface/hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(commit)
        (path := repository / "snapshots" / commit).mkdir(parents=True)
        return path

    shutil.copy(smollm_gguf(), snapshot(names["TOKENLOOM_MODEL"]))
    shutil.copy(smollm_gguf(), folder / "model.gguf")
    for target in (snapshot(names["TOKENLOOM_TOKENIZER"]), folder / "tokenizer"):
        weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(models / "final", target, ignore=weights, dirs_exist_ok=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def built(engine, models, files, tmp_path_factory):
    with closing(Project(engine, tmp_path_factory.mktemp("clone"), models)) as project:
        (project.folder / "second.yml").write_text(documented_override("engine-2"))
        (project.folder / "offline.yml").write_text(_OFFLINE.format(image=project.image("worker")))
        configure(project)
        project.compose("build", "registry", "worker", "store", "gateway")
        project.compose("create", "--no-build")
        # The engine's own user writes them, as it would a download.
        copy = ["--entrypoint=cp", "engine", "-r", "/files/huggingface", "/cache"]
        project.compose("run", "--rm", f"--volume={files}:/files:ro", *copy)
        yield project


def configure(project, *more_files, **settings):
    names = ":".join(["docker-compose.yml", LLAMA_CPP, "second.yml", "offline.yml", *more_files])
    usual = {"MODEL": "", "API_KEYS": KEY, "ENGINE_ARGS": " ".join(ARGUMENTS)}
    project.configure(COMPOSE_FILE=names, **usual | settings)


def up(project, *services):
    """With no services it starts both replicas."""
    # `--wait` would fail at once if an earlier test had left the gateway with no model.
    project.compose("up", "--detach", "--no-build", *services)
    gateway, replicas = project.container("gateway"), 1 if services else 2
    eventually(lambda: gateway.healthy and len(ready_workers(project)) == replicas, 300)
    return gateway


def ready_workers(project):
    status = project.container("gateway").execute("tokenloom", "status", "--json").stdout
    return [worker for worker in json.loads(status)["workers"] if worker["state"] == "ready"]


def counts_tokens(gateway):
    """Only a worker with a tokenizer can."""
    url, headers = f"{gateway.url(8000)}/tokenize", {"Authorization": f"Bearer {KEY}"}
    return httpx2.post(url, json={"prompt": "Paris"}, headers=headers, **DIRECT).is_success


def assert_whole(chunks):
    """llama.cpp's logits depend on its batches, so the text after a move may differ."""
    assert text_of(chunks) and chunks[-2]["choices"][0]["finish_reason"] == "length"
    assert chunks[-1]["usage"]["completion_tokens"] == LONG["max_tokens"]


def long_chat(gateway, key=KEY, **fields):
    return chat(gateway, key, stream_options={"include_usage": True}, **LONG, **fields)


def moves(chunks):
    return [chunk["tokenloom_move"] for chunk in chunks if "tokenloom_move" in chunk]


def test_up_serves_a_chat_and_only_the_worker_finds_the_engine(built):
    gateway = up(built, "gateway")

    assert "Paris" in answer(gateway, KEY, max_tokens=12)
    assert counts_tokens(gateway)
    lookup = ["getent", "hosts", "engine"]
    assert built.container("worker").execute(*lookup).stdout
    assert not gateway.execute(*lookup, check=False).stdout


def test_a_stream_waits_for_its_only_engine_to_restart(built):
    gateway, llama = up(built, "gateway"), built.container("engine")
    before = llama.state["StartedAt"]

    with long_chat(gateway) as (stream, _):
        chunks = [next(stream) for _ in range(3)]
        # Docker restarts no container that `docker kill` has ended.
        llama.execute("sh", "-c", "kill -KILL $(cat /proc/1/task/1/children)", check=False)
        chunks += stream

    assert_whole(chunks)
    assert llama.state["StartedAt"] != before


def test_the_engine_stops_only_after_its_worker_has_drained(built):
    with long_chat(up(built, "gateway")) as (stream, _):
        chunks = [next(stream) for _ in range(3)]
        built.compose("stop", "engine", "worker")
        chunks += stream

    assert_whole(chunks)
    worker = built.container("worker")
    assert worker.state["ExitCode"] == 0 and "with 1 generations to hand over" in worker.log


def test_a_stream_moves_when_its_engines_container_is_killed(built):
    gateway = up(built)
    engines = {built.container(f"worker{n}").address: f"engine{n}" for n in ("", "-2")}

    with long_chat(gateway) as (stream, address):
        chunks = [next(stream) for _ in range(3)]
        built.engine.docker("kill", built.container(engines.pop(address)).id)
        chunks += stream

    assert_whole(chunks)
    (replica,), move = engines, moves(chunks)[-1]
    assert move["position"] > 0 and move["worker_address"] == f"{replica}:21002"


def test_the_documented_file_serves_a_gguf_of_ones_own(built, files):
    (built.folder / "models").symlink_to(files)
    (built.folder / "own.yml").write_text(documented_override("LLAMA_ARG_MODEL"))
    built.down()
    configure(built, "own.yml", MODEL="mine", TOKENIZER="/models/tokenizer")
    try:
        gateway = up(built, "gateway")

        assert "Paris" in answer(gateway, KEY, model="mine", max_tokens=12)
        assert "/models/model.gguf" in built.container("engine").log
        assert counts_tokens(gateway)
    finally:
        built.down()
        configure(built)


def test_a_pod_keeps_its_engine_to_itself_and_hands_its_stream_over(built, files):
    llama = {"name": "llama.cpp", "tokenizer": "/models/tokenizer", "args": ARGUMENTS}
    model = {"name": "m", "modelClaim": "files", "model": "model.gguf", "engine": llama}
    values = f"--set-json=models={json.dumps([model])}", "--set=worker.resources.requests.cpu=1"

    with Pods(built, chart_objects(*values), {"files": files}) as pods:
        key = pods.secret("t-secrets", "api-keys")
        _, first, gateway = map(pods.start, ["t-registry", "t-worker-m", "t-gateway"])
        assert "Paris" in answer(gateway, key, model="m", max_tokens=12)
        second = pods.start("t-worker-m")
        workers = {worker.sidecar.address: worker for worker in (first, second)}
        url = f"http://{first.sidecar.address}:8080/health"
        assert second.sidecar.execute("curl", url, check=False).returncode == 7  # refused

        with long_chat(gateway, key, model="m") as (stream, address):
            chunks = [next(stream) for _ in range(3)]
            leaving = workers.pop(address)
            assert leaving.stop() == leaving.sidecar.stop() == 0
            chunks += stream

    assert_whole(chunks)
    (replica,) = workers
    assert moves(chunks)[-1]["worker_address"] == f"{replica}:21002"
