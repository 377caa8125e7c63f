"""A stream goes on at another gateway, in every dialect, while its worker lives."""

import itertools
import json
import os
import re
import subprocess

import httpx2
import pytest

from harness.cluster import ROOT
from harness.loads.resumable import RESUMABLE, comparable, connect, events_in, follow, read
from harness.stub_worker import script
from harness.tools import TOOLS, call, saying
from tests.keys.teams import ORIGIN, bearer, secret
from tests.resuming.samples import CHAT, HI, LETTERS, REQUESTS
from tests.support.programs import require

RED = bearer("red")


def refusal(site, body, last_id, headers=RED, path=CHAT):
    with connect(site.urls[1] + path, body, last_id, headers) as response:
        error = json.loads(response.read())["error"]
    return response.status_code, error["code"]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_that_is_cut_at_every_event_is_the_one_that_is_not(site, name):
    path, body = REQUESTS[name]
    pieced = list(follow(site.urls, path, body, RED, cut=lambda event: True))
    rest = read(site.urls[0] + path, body, pieced[0].id, RED)

    assert len(pieced) > 5 and len({event.id for event in pieced}) == len(pieced)
    assert [event.id for event in rest] == [event.id for event in pieced[1:]]
    assert comparable(rest) == comparable(pieced[1:])


def test_the_headers_change_nothing_but_the_ids(site):
    body = {
        "messages": saying(f"<think>\nHm.\n</think>\n\n{call(sku=7)}"),
        "tools": TOOLS,
        "seed": 1,
    }
    with site.gateways[0].stream(CHAT, body, headers=RED) as response:
        lines = [line for line in response.iter_lines() if line and line != ": ping"]
    events = read(site.urls[0] + CHAT, body, headers=RED)

    assert lines.pop() == "data: [DONE]" and events.pop().data == "[DONE]"
    plain = [json.loads(line.removeprefix("data: "))["choices"] for line in lines]
    assert plain == [event.data["choices"] for event in events]


def test_streams_without_a_seed_still_differ(site):
    body = {"prompt": ["Hi", "Hi"], "n": 2, "max_tokens": 12, "return_token_ids": True}
    answers = {}
    for run in range(2):
        for event in read(site.urls[0] + "/v1/completions", body, headers=RED)[:-1]:
            [choice] = event.data["choices"]
            answers.setdefault((run, choice["index"]), []).extend(choice.get("token_ids", ()))

    assert len(set(map(tuple, answers.values()))) == 8


def test_more_choices_than_places_take_turns_to_their_ends(site):
    body = {"prompt": "Hi", "n": 5, "max_tokens": 140} | LETTERS
    events = read(site.urls[0] + "/v1/completions", body, headers=RED)

    assert [e.data["choices"][0]["index"] for e in events[:700]] == [0, 1, 2, 3, 4] * 140


def test_a_remembered_answer_is_not_generated_again(site):
    body = {"prompt": "Hi", "max_tokens": 300} | LETTERS
    url = "/v1/completions"
    events = read(site.urls[0] + url, body, headers=RED)
    with site.cluster.brake():  # 300 steps would outlast the request's time limit
        assert read(site.urls[1] + url, body, events[-5].id, RED) == events[-4:]
        assert read(site.urls[1] + url, body, events[-1].id, RED) == []


def test_a_reconnection_replaces_a_connection_whose_loss_nobody_has_noticed(site):
    body = {"messages": HI, "max_tokens": 200} | LETTERS
    one = bearer("one")  # at its max_concurrent while the first connection stands
    with site.cluster.brake(after=3), connect(site.urls[0] + CHAT, body, None, one) as first:
        old = events_in(first)
        had = list(itertools.islice(old, 2))
        with connect(site.urls[0] + CHAT, body, had[-1].id, one) as second:
            assert second.status_code == 200
            *more, failure = had + list(old)
    rest = read(site.urls[1] + CHAT, body, failure.id, one)

    assert failure.data["error"]["code"] == "cancelled" and failure.id == more[-1].id
    assert read(site.urls[1] + CHAT, body, had[0].id, one) == more[1:] + rest


def test_each_refusal_says_which(site):
    body = {"messages": HI, "max_tokens": 5}
    id_ = read(site.urls[0] + CHAT, body, headers=RED)[1].id
    changed = [id_[:at] + "AB"[id_[at] == "A"] + id_[at + 1 :] for at in range(0, len(id_), 6)]

    for forged in (*changed, id_[:-1], id_ + "A", id_[:20], "7", "not an id!"):
        assert refusal(site, body, forged) == (400, "invalid_event_id")
    assert refusal(site, body, "é".encode("latin-1")) == (400, "invalid_event_id")
    assert refusal(site, body | {"max_tokens": 6}, id_) == (400, "request_changed")
    assert refusal(site, body, id_, path=f"/api{CHAT}") == (400, "request_changed")
    assert refusal(site, body, id_, path=f"/models/stub{CHAT}") == (400, "request_changed")
    assert refusal(site, body, id_, bearer("blue")) == (403, "caller_changed")


def test_a_body_may_be_written_another_way(site):
    body = {"messages": [{"role": "user", "content": "é"}], "max_tokens": 5, "temperature": 1.0}
    events = read(site.urls[0] + CHAT, body, headers=RED)
    again = {"temperature": 1, "stream": True, "stop": None} | body | {"temperature": 1}
    text = "\ufeff" + json.dumps(again, indent=2).replace("\n", "\r\n")
    headers = RED | {"last-event-id": events[-2].id}

    reply = site.gateways[1].post(CHAT, content=text.encode(), headers=headers)

    assert reply.text == f"data: [DONE]\nid: {events[-1].id}\n\n"


def test_a_header_that_cannot_be_honoured_is_named(site):
    def post(headers, **fields):
        body = {"messages": HI, "max_tokens": 2} | fields
        return site.gateways[0].post(CHAT, body, headers=RED | headers)

    assert post(RESUMABLE).headers["x-tokenloom-ignored"] == "x-tokenloom-resumable"
    assert post({"last-event-id": "abc"}).json()["error"]["param"] == "Last-Event-ID"
    bad = post({"x-tokenloom-resumable": "yes"}, stream=True)
    assert (bad.status_code, bad.json()["error"]["param"]) == (400, "x-tokenloom-resumable")
    assert "\nid: " not in post({"x-tokenloom-resumable": "False"}, stream=True).text


@pytest.mark.slow
def test_official_clients_read_a_stream_with_ids_and_pings(site):
    slow = [{"role": "user", "content": script(say="Hi", seconds=0.15)}]
    options = {"model": "stub", "messages": slow, "max_tokens": 2, "extra_headers": RESUMABLE}
    chunks = site.gateways[0].openai(secret("red")).chat.completions.create(stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hi"
    with site.gateways[0].anthropic(secret("red")).messages.stream(**options) as stream:
        assert stream.get_final_text() == "Hi"


def test_browsers_may_send_the_headers_and_openapi_has_them(site):
    names = "last-event-id, x-tokenloom-resumable"
    asked = {"origin": ORIGIN, "access-control-request-method": "POST"}
    asked["access-control-request-headers"] = names
    allowed = httpx2.options(site.urls[0] + CHAT, headers=asked, trust_env=False).headers
    operation = site.gateways[0].get("/openapi.json").json()["paths"][CHAT]["post"]

    assert allowed["access-control-allow-headers"] == names
    assert sorted(each["name"].lower() for each in operation["parameters"]) == names.split(", ")


def test_the_docs_curl_commands_give_one_whole_stream(mesh, tmp_path):
    require("curl")
    page = (ROOT / "docs" / "resuming.md").read_text()
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    commands = commands.replace("localhost:8000", mesh.gateway.address)
    commands = commands.replace('"Name three rivers."', json.dumps(script(say="The Nile.")))
    clean = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}

    printed = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=clean, text=True)

    assert "".join(re.findall(r'"content":"(.*?)"', printed)) == "The Nile."
    assert printed.count("[DONE]") == 1
