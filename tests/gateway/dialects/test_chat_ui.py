"""chat-ui: its old tgi endpoint through npm's own client, and what its OpenAI one reads."""

import json
import subprocess

import pytest

from harness.cluster import ROOT, eventually, idle
from harness.models.vocabulary import EOS
from harness.stub_worker import script
from harness.tools import saying
from tests.support.programs import require

FOLDER = ROOT / "tests" / "node"


@pytest.fixture(scope="module", params=["2.6.3", "2.8.0"])
def chat_ui(request, mesh):
    node = require("node")
    if not (FOLDER / "node_modules").exists():
        flags = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run([require("npm"), "install", *flags], cwd=FOLDER, check=True)

    def ask(*requests):
        command = [node, "chat_ui.js", request.param, mesh.gateway.url, json.dumps(requests)]
        return json.loads(subprocess.check_output(command, cwd=FOLDER, timeout=60))

    return ask


def test_the_title_and_the_answer_run_at_once(chat_ui):
    texts = ["A title of some length, too", "An answer: 鲸, and some more"]

    title, answer = chat_ui(
        *({"inputs": "<s>" + script(text, seconds=0.02), "truncate": 10**6} for text in texts)
    )

    assert (
        [title["final"], answer["final"]]
        == texts
        == ["".join(s["tokens"]) for s in (title, answer)]
    )
    assert max(title["firstAt"], answer["firstAt"]) < min(title["lastAt"], answer["lastAt"])


def test_a_reader_that_leaves_cancels_its_generation_quietly(chat_ui, mesh):
    [seen] = chat_ui({"inputs": script("a" * 500, seconds=0.2), "leaveAfter": 2})

    eventually(lambda: idle(mesh.client))
    assert seen["tokens"] == ["a", "a"] and "Traceback" not in mesh.gateway.log


def test_an_empty_answer_has_an_ordinary_token_first_and_is_logged(chat_ui, mesh):
    before = mesh.worker.log.count("got an empty answer: the model ended it at once")

    [seen] = chat_ui({"inputs": script([EOS])})

    assert (seen["tokens"], seen["final"], seen["error"]) == ([""], "", None)
    assert mesh.worker.log.count("got an empty answer: the model ended it at once") == before + 1


def test_errors_are_thrown_with_their_cause(chat_ui):
    long, cut, broken = chat_ui(
        {"inputs": "x" * 5000},
        {"inputs": "x" * 5000 + script("Yes"), "truncate": 1000},
        {"inputs": script("abcd", fault="nan", after=2)},
    )

    assert "5001 tokens" in long["error"] and "4096" in long["error"]
    assert cut["final"] == "Yes"
    assert broken["tokens"] == ["a", "b"] and "NaN" in broken["error"]


def test_what_the_openai_endpoint_reads(mesh):
    entry = mesh.gateway.get("/v1/models").json()["data"][0]
    [provider] = entry["providers"]
    model = f"{entry['id']}:{provider['provider']}"

    reply = mesh.openai.chat.completions.create(model=model, messages=saying("Hi"))

    assert (provider["supports_tools"], provider["context_length"]) == (True, 4096)
    assert entry["architecture"]["input_modalities"] == ["text"] and "description" not in entry
    assert reply.choices[0].message.content == "Hi"
