"""Options, URLs, keys, and an upstream that comes late or goes away."""

import base64
import re
import socket
from contextlib import closing

import pytest

from harness.cluster import TOKENLOOM, Gateway, eventually, run
from tests.support.upstreams.scripted_upstream import ScriptedUpstream, Status
from tokenloom import TokenloomError
from tokenloom_service.process import ServiceError
from tokenloom_worker.runtimes.upstream.address import Address
from tokenloom_worker.settings import WorkerSettings

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "typed",
    [
        " http://h:1/v1/ ",
        "http://h:1",
        "h:1/",
        "http://h:1/v1/chat/completions",
        "u:pass@h:1/v1?k=2",
    ],
)
def test_usual_ways_to_type_a_url_are_alike(typed):
    assert str(Address(typed, None)) == "http://h:1/v1"


@pytest.mark.parametrize(
    "typed", ["", "8080", "ftp://h/v1", "http://u:secret/@h", "http://h:secret"]
)
def test_a_bad_url_is_refused_without_being_shown(typed):
    with pytest.raises(ServiceError, match="--upstream must be a URL") as refusal:
        Address(typed, None)

    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "option",
    [{"dtype": "float16"}, {"quantize": "int8"}, {"tensor_parallel": 2}, {"chat_template": "x"}],
    ids=min,
)
def test_options_for_our_own_engine_are_refused_by_name(option):
    with pytest.raises(ServiceError, match=f"--{min(option).replace('_', '-')} cannot be used"):
        WorkerSettings(model="m", upstream="h:1", **option)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["worker", "c", "--port", 0], "has no model 'c'. It has: a, b"),
        (["worker", "a", "--port", 0, "--max-model-len", 99], "which is 64 tokens"),
        (["serve", "a", "--workers", 2], "--workers cannot be used with --upstream"),
        (["serve"], "--upstream needs MODEL"),
    ],
)
def test_a_start_that_cannot_work_names_the_cause(arguments, cause):
    with closing(ScriptedUpstream("a", "b", max_model_len=64)) as server:
        done = run(*arguments, "--upstream", server.url)

    assert done.returncode == 1 and cause in done.stderr


def test_it_waits_for_its_upstream_and_follows_it_down_and_up(site, ending):
    server, name = ending.enter_context(closing(ScriptedUpstream())), site.new_name()
    listing, server.listing = server.listing, Status(503, {"error": {"message": "Loading model"}})
    proxy = ending.enter_context(socket.create_server(("127.0.0.1", 0)))  # it never answers
    variables = dict.fromkeys(
        ("http_proxy", "HTTP_PROXY"), f"http://127.0.0.1:{proxy.getsockname()[1]}"
    )
    url = server.url.replace("//", "//me:open-sesame@")
    worker = site.front(name, url, env=variables | {"no_proxy": "", "NO_PROXY": ""})
    ending.callback(worker.kill)

    worker.logged("waiting.*HTTP 503: Loading model")
    assert "registered" not in worker.log
    server.listing = listing
    site.await_state(worker, "ready")

    server.close()
    worker.logged("Connection refused")  # a probe that was under way fails in other words
    site.await_state(worker, "unhealthy")
    with pytest.raises(TokenloomError, match="upstream server is down"):
        site.python.chat("Hi", model=name)
    server.start()
    site.await_state(worker, "ready")
    assert site.python.chat("Hi", model=name).result().text == "Hello there"

    server.reply = Status(401, {"error": "open-sesame is wrong"})
    with pytest.raises(TokenloomError, match=r"\*\*\* is wrong"):
        site.python.chat("Hi", model=name)
    sent = server.seen[0].headers["authorization"]
    assert base64.b64decode(sent.removeprefix("Basic ")) == b"me:open-sesame"
    assert "Connection refused" in worker.log and "open-sesame" not in worker.log


@pytest.mark.parametrize(
    ("flag", "cause"), [("--upstream", "--upstream must be a URL"), ("--api-keys", "--api-keys: ")]
)
def test_serve_does_not_take_a_flag_from_an_unset_shell_variable_for_absent(flag, cause):
    with closing(ScriptedUpstream("a")) as server:
        done = run("serve", "a", "--port", 0, "--grpc-port", 0, "--upstream", server.url, flag, "")

    assert done.returncode == 1 and cause in done.stderr.splitlines()[-1]


def test_a_callers_key_in_place_of_the_gateways_is_pointed_out(cluster):
    env, ports = {"TOKENLOOM_API_KEY": "hush"}, ["--port", 0, "--grpc-port", 0]
    with closing(ScriptedUpstream("a")) as server:
        serve = cluster.start([*TOKENLOOM, "serve", "a", "--upstream", server.url, *ports], env=env)
        cluster.registry()
        alone = cluster.start(
            [*TOKENLOOM, "gateway", "--registry", cluster.addresses, *ports], env=env
        )

        eventually(lambda: all("set TOKENLOOM_API_KEYS" in s.log for s in (serve, alone)))


def test_a_server_with_no_list_of_models_gets_the_name_as_it_is(site, ending):
    server, name = ending.enter_context(closing(ScriptedUpstream())), site.new_name()
    server.listing = Status(404, "Not Found")
    worker = site.front(name, server.url)
    ending.callback(worker.kill)
    site.await_state(worker, "ready")

    assert site.python.chat("Hi", model=name).result().text == "Hello there"
    assert [seen.body["model"] for seen in server.seen] == [name]
    wrong = run("worker", name, "--port", 0, "--upstream", f"{server.url}/wrong")
    assert wrong.returncode == 1 and "which ends in /v1" in wrong.stderr


def test_serve_fronts_several_models_of_one_server_and_counts_their_tokens(cluster):
    server = cluster.enter_context(closing(ScriptedUpstream("a", "b:latest", "c")))
    ports = ["--port", 0, "--grpc-port", 0, "--metrics-port", 0]
    upstream = ["--upstream", server.url, "--upstream-api-key", "a-secret"]
    serve = cluster.start([*TOKENLOOM, "serve", "a", "b", *upstream, *ports], Gateway)
    serve.logged("tokenloom is ready")

    reply = serve.openai().chat.completions.create(model="b", messages=HI)

    ((_, headers, body),) = server.seen
    assert reply.choices[0].message.content == "Hello there"
    assert (body["model"], headers["authorization"]) == ("b:latest", "Bearer a-secret")
    assert "a-secret" not in serve.log

    def counted():
        lines = re.findall(
            r'tokenloom_(\w+)_tokens_total\{model="b"\} (\d+)', serve.get("/metrics").text
        )
        return {name: int(count) for name, count in lines}

    eventually(
        lambda: counted().items() >= {"prompt": 7, "generated": 5, "worker_generated": 5}.items()
    )
    serve.process.terminate()
    assert serve.wait() == 0
