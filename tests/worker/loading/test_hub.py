"""Downloads, against a small hub on loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from harness.cluster import TOKENLOOM, Service, eventually, run
from harness.models.hub import CUT, HOLD, running_hub

RESOLVE = """
import json, os, resource, sys, time
from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.resolve import resolve
time.sleep = lambda seconds: None  # the hub's client waits for half a minute between its retries
if limit := int(os.environ.get("FILE_LIMIT", 0)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
for model, revision in json.loads(sys.argv[1]):
    try:
        folder = resolve(model, revision).folder
        print(folder.name[0], *sorted(path.name for path in folder.iterdir()))
    except Fault as fault:
        print(f"{fault.finding.blame}: {fault}")
"""
WEIGHTS = "model.safetensors"
SHARDS = ["model-00000-of-00001.safetensors", "model-00001-of-00001.safetensors"]
NAMES = {
    "both": ["config.json", WEIGHTS, "pytorch_model.bin", "onnx/model.onnx"],
    "old": ["config.json", "pytorch_model.bin", "training_args.bin", "checkpoint-1/config.json"],
    "sharded": ["config.json", *SHARDS],
    "large": ["config.json"],
}


@pytest.fixture
def hub(tmp_path):
    repositories = {name: dict.fromkeys(files, b"{}") for name, files in NAMES.items()}
    index = {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    repositories["sharded"][f"{WEIGHTS}.index.json"] = json.dumps(index).encode()
    repositories["large"][WEIGHTS] = bytes(2**16)
    with running_hub(repositories, tmp_path / "cache") as hub:
        yield hub


def resolving(*names):
    requests = [(f"org/{name}".partition("@")[0], name.partition("@")[2]) for name in names]
    return [sys.executable, "-c", RESOLVE, json.dumps(requests)]


def resolve(hub, *names, **variables):
    env = os.environ | hub.env | variables
    return subprocess.check_output(resolving(*names), env=env, text=True).splitlines()


def test_one_format_is_fetched_and_then_serves_offline(hub):
    wanted = ["both", "both@v1", "old"]
    expected = [
        "a config.json model.safetensors",
        "b config.json model.safetensors",
        "a config.json pytorch_model.bin",
    ]

    assert resolve(hub, *wanted) == expected
    *cached, absent = resolve(hub, *wanted, "new", HF_HUB_OFFLINE="1")
    assert cached == expected and "HF_HUB_OFFLINE" in absent


def test_each_refusal_is_one_line_with_its_remedy(hub):
    gated, missing, revision = resolve(hub, "gated", "typo", "old@v9")

    assert "is gated" in gated and "HF_TOKEN" in gated
    assert "Check the spelling" in missing
    assert "no revision 'v9'" in revision


@pytest.mark.slow
def test_weights_that_do_not_arrive_give_the_downloads_own_error(hub):
    hub.faults = {WEIGHTS: 403, "pytorch_model.bin": 429, SHARDS[0]: CUT}

    forbidden, limited, cut = errors = resolve(hub, "both", "old", "sharded")

    assert all(error.startswith("serving set-up: ") for error in errors)
    assert "HTTP 403 Forbidden" in forbidden and WEIGHTS in forbidden and "HF_TOKEN" in forbidden
    assert "HTTP 429 Too Many Requests" in limited and "Wait" in limited
    assert "peer closed connection" in cut and "Check the network" in cut
    assert not hub.partial_files()

    hub.faults = {"api": 503}
    shutil.rmtree(hub.cache / "models--org--old" / "trees", ignore_errors=True)  # as older clients
    assert ["HTTP 503" in error for error in resolve(hub, "both", "old")] == [True, True]


@pytest.mark.slow
def test_a_full_disk_is_named(hub):
    (error,) = resolve(hub, "large", FILE_LIMIT="4096")

    assert "File too large" in error and f"Make room in {hub.cache}" in error
    assert not hub.partial_files()


@pytest.mark.slow
def test_a_cache_with_its_weights_stands_in_for_a_failing_hub(hub):
    resolve(hub, "sharded")
    hub.repositories["sharded"]["notes.txt"] = b"{}"
    shutil.rmtree(hub.cache / "models--org--sharded" / "trees", ignore_errors=True)
    hub.faults = {"notes.txt": 403}

    assert resolve(hub, "sharded") == [f"a config.json {' '.join(SHARDS)} {WEIGHTS}.index.json"]


@pytest.fixture
def start(hub):
    services = []

    def started(command):
        services.append(Service(command, hub.env))
        return services[-1]

    yield started
    for service in services:
        service.close()


def weights_under_way(hub, name):
    """The partial file of a download that is held. config.json's is gone by then."""
    folder = hub.cache / f"models--org--{name}"
    eventually(lambda: list(folder.glob("snapshots/*/config.json")), 100)
    return eventually(lambda: list(folder.glob("blobs/*.incomplete")))[0]


def test_a_long_download_logs_its_bytes(hub, start):
    hub.repositories["large"][WEIGHTS], hub.faults = bytes(24 * 2**20), {WEIGHTS: HOLD}
    python, option, code, names = resolving("large")
    eager = "import logging; from tokenloom_worker import progress; progress.FIRST_SECONDS = 0.1"
    fetching = start([python, option, f"{eager}; logging.basicConfig(level=20){code}", names])

    line = r"downloading org/large: [1-5]\d% \(\S+ of 24.0 MiB\)"
    eventually(lambda: re.search(line, fetching.log), 100)
    hub.release.set()

    assert fetching.wait() == 0 and "\r" not in fetching.log


@pytest.mark.slow
def test_only_its_own_and_abandoned_partial_files_are_removed(hub, start):
    hub.faults = {WEIGHTS: HOLD}
    live = start(resolving("large"))
    lives = weights_under_way(hub, "large")
    abandoned, recent = (lives.with_name(f"{etag}.0123abcd.incomplete") for etag in "ef")
    for path in (abandoned, recent):
        path.touch()
    for path in (abandoned, lives):
        os.utime(path, (time.time() - 3600,) * 2)

    stopped = start(resolving("large@v1"))
    eventually(lambda: list(hub.cache.glob("*/snapshots/b*/config.json")))
    eventually(lambda: set(hub.partial_files()) - {lives, abandoned, recent})
    stopped.signal(signal.SIGTERM)

    assert stopped.wait() == -signal.SIGTERM
    assert set(hub.partial_files()) == {lives, recent}
    hub.release.set()
    assert live.wait() == 0 and f"a config.json {WEIGHTS}" in live.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "number"),
    [
        (["worker", "--port", 0], signal.SIGTERM),
        (["serve", "--port", 0, "--grpc-port", 0, "--workers", 2], signal.SIGTERM),
        (["doctor"], signal.SIGINT),
    ],
    ids=["worker", "serve", "doctor"],
)
def test_a_signal_during_a_download_leaves_nothing_behind(hub, start, command, number):
    hub.faults = {WEIGHTS: HOLD}
    service = start([*TOKENLOOM, *command, "org/large"])
    weights_under_way(hub, "large")

    service.signal(number)

    assert service.wait() == (0 if command[0] == "serve" else -number)
    assert not hub.partial_files() and "Traceback" not in service.log


@pytest.mark.slow
def test_a_tokenizer_that_cannot_be_downloaded_is_not_the_checkpoints_fault(hub, tiny_checkpoint):
    files = {path.name: path.read_bytes() for path in tiny_checkpoint.iterdir()}
    hub.repositories["tiny"] = {name: files[name] for name in ("config.json", WEIGHTS)}
    resolve(hub, "tiny")  # as another program leaves the cache, if it wants only the model
    shutil.rmtree(hub.cache / "models--org--tiny" / "trees", ignore_errors=True)
    hub.repositories["tiny"], hub.faults = files, {"tokenizer.json": 403}

    done = run("doctor", "org/tiny", env=os.environ | hub.env)

    assert "HTTP 403" in done.stdout and done.stdout.endswith("the serving set-up is at fault\n")


@pytest.mark.slow
def test_the_doctor_does_not_blame_a_checkpoint_that_cannot_be_downloaded(hub):
    hub.faults = {WEIGHTS: 403}

    done = run("doctor", "org/both", env=os.environ | hub.env)

    assert "HTTP 403" in done.stdout and done.stdout.endswith("the serving set-up is at fault\n")
