"""Reloads, with workers that front a scripted server and so need no torch."""

import os
import pty
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from harness.cluster import TOKENLOOM, Cluster, alive, eventually, free_port, run
from tests.support.serving import Serve
from tokenloom import TokenloomError


@pytest.fixture(scope="module")
def serve(engine, tmp_path_factory):
    models = [engine.entry("old,chat", "v1"), engine.entry("gone", "other")]
    with Cluster() as cluster:
        # With no grace at all, only a departure that has no time limit lets a stream finish.
        yield Serve.start(cluster, tmp_path_factory.mktemp("serve"), models, grace_period=0)


@contextmanager
def steady_load(serve, model):
    answers, stop = [], threading.Event()

    def ask():
        while not stop.wait(0.02):
            answers.append(serve.says(model))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            eventually(lambda: answers or asking.done())
            yield answers
        finally:
            stop.set()
        asking.result()


def down(name):
    """Its worker waits for its server, and so loads for ever."""
    return {"name": name, "model": name, "upstream": f"http://127.0.0.1:{free_port()}/v1"}


def test_a_reload_replaces_and_removes_and_drops_nothing(serve, engine):
    direct, relayed = serve.cluster.client(serve.registry), serve.cluster.client(serve.grpc_address)
    streams = [direct.chat("Wait", model="chat"), relayed.chat("Wait", model="gone")]
    assert [next(stream).text for stream in streams] == ["v1", "other"]

    with steady_load(serve, "chat") as answers:
        status, output = serve.reload([engine.entry("new,chat", "v2")])
        eventually(lambda: answers[-1] == "v2")

    assert status == 0 and all(s in output for s in ("adding new", "removing gone", "done"))
    assert answers == sorted(answers) and answers[0] == "v1"
    assert [serve.chat(name).status_code for name in ("old", "gone")] == [404, 404]
    assert serve.names() == ["chat", "new"]
    for client in (direct, relayed, serve.cluster.client(serve.grpc_address)):
        with pytest.raises(TokenloomError, match="'gone' is not served; these are: new"):
            client.chat("Hi", model="gone")
    eventually(lambda: serve.listed("gone") == ["draining"])
    engine.release.set()
    assert [stream.result().text for stream in streams] == ["v1 to the end", "other to the end"]
    eventually(lambda: len(serve.children()) == len(serve.workers()) == 1)
    assert serve.chat("gone").status_code == 404


def test_a_broken_model_or_a_fixed_option_changes_nothing(serve, engine):
    good = [engine.entry("new,chat", "v2")]
    assert serve.reload(good)[0] == 0
    before = serve.listed("chat", "id")

    with steady_load(serve, "chat") as answers:
        broken = serve.reload([engine.entry("new,chat", "v1"), engine.entry("x", "absent")])
    serve.write(good, port=1)
    serve.signal(signal.SIGHUP)

    assert broken[0] == 1 and "nothing was changed: x could not be loaded" in broken[1]
    assert "has no model 'absent'" in broken[1] and set(answers) == {"v2"}
    serve.logged(r"line \d+: port cannot change while serve runs")
    eventually(lambda: len(serve.children()) == 1)
    assert serve.listed("chat", "id") == before

    serve.children()[0].kill()  # it comes back as it was, whatever the file holds now
    eventually(lambda: serve.listed("chat", "id") not in (before, []))
    assert serve.says("chat") == "v2"


@pytest.mark.slow
def test_a_new_worker_that_dies_before_the_switch_changes_nothing(serve, engine):
    before = serve.workers()
    reload = serve.begin_reload([engine.entry("new,chat", "third"), down("slow")])
    reload.logged("new is ready")

    next(child for child in serve.children() if "third" in child.cmdline()).kill()

    assert reload.wait() == 1 and "nothing was changed: a new worker of new died" in reload.log
    assert [worker["id"] for worker in serve.workers()] == [worker["id"] for worker in before]


@pytest.mark.slow
def test_a_later_reload_takes_over_and_sigterm_ends_one(cluster, engine, tmp_path):
    kept = engine.entry("kept", "v1")
    serve = Serve.start(cluster, tmp_path, [kept, engine.entry("gone", "v2")], processes=2)
    before = serve.listed("kept", "id")
    stuck = serve.begin_reload([kept, down("a")])
    stuck.logged("loading a")

    assert serve.reload([kept])[0] == 0
    assert {serve.chat("gone").status_code for _ in range(10)} == {404}  # each on a new connection
    assert stuck.wait() == 1 and "a later reload" in stuck.log
    assert serve.listed("kept", "id") == before

    stuck = serve.begin_reload([kept, down("b")])
    stuck.logged("loading b")
    serve.config.unlink()
    os.mkfifo(serve.config)  # a further reload hangs as it reads, as it may in a download
    serve.signal(signal.SIGHUP)
    eventually(lambda: serve.log.count("reload: reading") == 4)
    processes = psutil.Process(serve.process.pid).children(recursive=True)
    serve.signal(signal.SIGTERM)

    assert (serve.wait(), stuck.wait()) == (0, 1) and "serve is stopping" in stuck.log
    assert not any(map(alive, processes)) and "Traceback" not in serve.log
    gone = run("reload", env=os.environ | serve.env)
    assert gone.returncode == 1 and "no `tokenloom serve` is running" in gone.stderr


@pytest.mark.slow
def test_without_a_file_sighup_is_harmless_unless_the_terminal_has_closed(engine, tmp_path):
    terminal, ours = pty.openpty()
    flags = ["--upstream", engine.url, "--port", "0", "--grpc-port", "0", "--database", "none"]
    command = [*TOKENLOOM, "serve", "v1", *flags, "--tokenizer", "none"]
    with (log := tmp_path / "log").open("w") as output:
        serve = subprocess.Popen(command, stdin=ours, stdout=output, stderr=output)
    try:
        eventually(lambda: "tokenloom is ready" in log.read_text(), 120)
        serve.send_signal(signal.SIGHUP)
        eventually(lambda: "nothing has changed" in log.read_text())

        serve.send_signal(signal.SIGHUP)  # some terminals do this before they close
        os.close(terminal)

        assert serve.wait(60) == 0
    finally:
        serve.kill()
        os.close(ours)
