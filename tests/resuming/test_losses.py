"""A stream goes on when its worker or its gateway has died too."""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from harness.cluster import ROOT, TOKENLOOM, free_port
from harness.loads.resumable import comparable, connect, events_in, read
from harness.stub_worker import script
from tests.keys.teams import bearer, secret
from tests.resuming.samples import CHAT, HI, LETTERS, REQUESTS
from tests.support.programs import require
from tests.support.upstreams.scripted_upstream import ScriptedUpstream, saying

RED = bearer("red")


def under(model, path):
    return f"/models/{model}{path}"


def status_of(url, body, last_id):
    with connect(url, body, last_id, RED) as response:
        return response.status_code, json.loads(response.read())["error"]["code"]


def test_without_its_worker_an_answer_is_made_again_or_refused(site):
    """The second worker cuts prompts into other chunks, and does not speculate."""
    first = site.add("mortal")
    site.await_listing("mortal", first)
    named = {"model": "mortal"}
    requests = {
        name: (under("mortal", path), body) if "inputs" in body else (path, body | named)
        for name, (path, body) in REQUESTS.items()
    }
    repeats = script(say="abcdefgh" * 6) + "abcdefgh" * 6  # which drafts can guess
    requests["drafts"] = CHAT, {"messages": [{"role": "user", "content": repeats}]} | named
    answers = {n: read(site.urls[0] + p, b, headers=RED) for n, (p, b) in requests.items()}
    others = [
        site.add("mortal", "--max-running", 3, "--speculate", 0),
        site.add("mortal", "--weights", "newer"),
    ]
    first.kill()
    site.await_listing("mortal", *others)

    for name, (path, body) in requests.items():
        cut = len(answers[name]) // 2
        rest = read(site.urls[1] + path, body, answers[name][cut - 1].id, RED)
        assert comparable(rest) == comparable(answers[name][cut:]), name

    others[0].kill()
    site.await_listing("mortal", others[1])
    path, body = requests["chat"]
    for event in answers["chat"][0], answers["chat"][4], answers["chat"][-1]:
        assert status_of(site.urls[1] + path, body, event.id) == (410, "not_reproducible")
    others[1].kill()


@pytest.mark.slow
def test_after_a_failover_the_replica_remembers_the_whole_answer(site):
    workers = [site.add("twins") for _ in range(3)]
    site.await_listing("twins", *workers)
    path = under("twins", "/generate_stream")
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 3000, "do_sample": True}}
    with site.cluster.brake(after=500), connect(site.urls[0] + path, body, None, RED) as response:
        stream = events_in(response)
        had = list(itertools.islice(stream, 480))
        address = response.headers["x-tokenloom-worker"]
        next(worker for worker in workers if worker.address == address).kill()
        while "tokenloom_move" not in had[-1].data:
            had.append(next(stream))
    with site.cluster.brake():  # to compute it again would outlast the request's time limit
        rest = read(site.urls[1] + path, body, had[-1].id, RED, limit=2)
        again = read(site.urls[1] + path, body, had[-3].id, RED, limit=4)  # names the dead worker

    assert [event.data["index"] for event in rest] == [len(had) + 1, len(had) + 2]
    assert comparable(again) == comparable(had[-2:] + rest)
    for worker in workers:
        worker.kill()


@pytest.mark.slow
def test_a_reconnection_waits_for_a_worker_to_start(site):
    worker = site.add("a/restarted")
    site.await_listing("restarted", worker)
    chat = {"model": "restarted", "messages": HI, "max_tokens": 9} | LETTERS
    tgi = under("restarted", "/generate_stream"), REQUESTS["tgi"][1]
    background = "/v1/responses", REQUESTS["background"][1] | {"model": "restarted"}
    requests = [(CHAT, chat, RED), (CHAT, chat, bearer("few")), (*tgi, RED), (*background, RED)]
    answers = [read(site.urls[0] + path, body, headers=key) for path, body, key in requests]
    worker.kill()
    site.await_listing("restarted")

    with ThreadPoolExecutor() as threads:
        rests = [
            threads.submit(read, site.urls[1] + path, body, events[2].id, key)
            for (path, body, key), events in zip(requests, answers, strict=True)
        ]
        rests[-1].result()  # a background response needs only the store
        worker = site.add("a/restarted")

    for rest, events in zip(rests, answers, strict=True):
        assert comparable(rest.result()) == comparable(events[3:])
    worker.kill()


@pytest.mark.slow
def test_an_outside_engine_that_never_repeats_itself(site):
    def front():
        command = [*TOKENLOOM, "worker", "outside", "--upstream", engine.url]
        site.await_listing("outside", worker := site.cluster.worker(command=command))
        return worker

    with closing(ScriptedUpstream()) as engine:
        numbers = itertools.count()
        engine.reply = lambda body: saying("One", f" {next(numbers)}", " and", " more")
        worker, body = front(), {"model": "outside", "messages": HI}
        events = read(site.urls[0] + CHAT, body, headers=RED)

        assert read(site.urls[1] + CHAT, body, events[2].id, RED) == events[3:]
        worker.kill()
        worker = front()
        assert status_of(site.urls[1] + CHAT, body, events[2].id) == (410, "not_reproducible")
        worker.kill()


@pytest.mark.slow
def test_the_examples_outlive_their_gateway(site, tmp_path):
    text = "Rivers run to the sea, 海 and 🌊, " * 6 + "and never fill it up at all."
    prompt, folder = script(say=text), ROOT / "examples" / "resuming"
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True}
    doomed = site.cluster.gateway(*site.flags)
    commands = [
        [require("bash"), folder / "resume.sh", json.dumps(body)],
        [sys.executable, folder / "resume.py", "stub", prompt],
        [require("node"), folder / "resume.mjs", "stub", prompt],
    ]
    clean = ["env", "-i", f"HOME={tmp_path}", f"PATH={Path(require('curl')).parent}"]
    clean += ["PYTHONUTF8=1", f"OPENAI_API_KEY={secret('red')}"]
    with site.cluster.brake(seconds=0.5):
        runs = [site.cluster.start([*clean, *c, doomed.url, site.urls[1]]) for c in commands]
        for run in runs:
            run.logged("R")
        doomed.kill()
        assert not any("all." in run.log or "DONE" in run.log for run in runs)

    assert [run.wait() for run in runs] == [0, 0, 0]
    chunks = [json.loads(line) for line in runs[0].log.splitlines() if line.startswith("{")]
    said = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert [said, runs[1].log, runs[2].log] == [text] * 3


@pytest.mark.slow
def test_a_response_that_could_not_be_stored_is_stored_on_resuming(site):
    hasty = "from tokenloom_gateway.store import client; client.PATIENCE_SECONDS = 0.1"
    nowhere = f"127.0.0.1:{free_port()}"
    lacking = site.cluster.gateway(
        *site.flags, "--store", nowhere, "--replica-wait", 0, setup=hasty
    )
    body = {"input": HI, "max_output_tokens": 4}
    *good, failed, error = read(lacking.url + "/v1/responses", body, headers=RED)
    [last] = read(site.urls[0] + "/v1/responses", body, error.id, RED)

    assert failed.is_failure and failed.id == error.id == good[-1].id
    assert last.name == "response.incomplete"
    stored = site.gateways[1].get(f"/v1/responses/{last.data['response']['id']}", headers=RED)
    assert stored.json()["output"] == last.data["response"]["output"]
