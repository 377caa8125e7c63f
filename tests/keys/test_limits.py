"""`max_concurrent` and `tokens_per_minute`, as clients meet them."""

import pickle
import subprocess
from contextlib import closing

import anthropic
import grpc
import openai
import pytest

from harness.cluster import TOKENLOOM, eventually
from harness.loads.streams import channel_to, spec
from tests.keys.teams import ORIGIN, KeyedStream, bearer, complete, secret
from tests.support.pictures import image_part, user
from tests.support.programs import require
from tests.support.telemetry import Scrape
from tests.support.upstreams.scripted_upstream import USAGE, ScriptedUpstream, saying
from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub

LONG = "x" * 100  # ten minutes of a poor team's tokens
CHAT = {"model": "big", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


@pytest.fixture(scope="module")
def spent(site):
    """A team that has overdrawn its tokens, in one answer which was not cut."""
    reply = complete(site.door, name := site.poor_team(), prompt=LONG, max_tokens=50)
    assert reply.json()["usage"]["completion_tokens"] == 50
    return name


def free_places(gateway, name):
    headers = gateway.get("/v1/models", headers=bearer(name)).headers
    return int(headers["x-ratelimit-remaining-requests"])


def check_facts(facts):
    assert 600 < int(facts["retry-after"]) <= 900
    assert (facts["x-ratelimit-limit-tokens"], facts["x-ratelimit-remaining-tokens"]) == ("10", "0")
    assert facts["x-ratelimit-reset-tokens"].endswith("s")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2}),
        ("/v1/chat/completions", CHAT | {"messages": user(image_part("http://127.0.0.1/a"))}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v2/rerank", {"query": "Hi", "documents": ["a"]}),
        ("/rerank", {"query": "Hi", "texts": ["a"]}),
        ("/classify", {"input": "Hi"}),
        ("/v1/messages", CHAT),
        ("/generate_stream", {"inputs": "Hi"}),
    ],
)
def test_every_dialect_says_429_and_when_to_return(site, spent, path, body):
    reply = site.door.post(path, body, headers=bearer(spent) | {"origin": ORIGIN})

    assert reply.status_code == 429 and "10 tokens per minute" in reply.text
    check_facts(reply.headers)
    exposed = reply.headers["access-control-expose-headers"].split(", ")
    assert {name for name in reply.headers if "ratelimit" in name} <= set(exposed)


def test_grpc_gives_the_same_facts(site, spent):
    with channel_to(site.door.grpc_address) as channel, pytest.raises(grpc.RpcError) as status:
        request = pb.CompleteRequest(spec={"model": "big", "prompt": "Hi"})
        GenerateServiceStub(channel).Complete(request, metadata=[*bearer(spent).items()])
    assert status.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    check_facts(dict(status.value.trailing_metadata()))

    client = site.grpc(spent)
    for call in (client.complete, client.embed):
        with pytest.raises(TokenloomError) as refusal:
            call("Hi", model="big")
        assert (refusal.value.reason, refusal.value.retryable) == ("rate_limit_exceeded", True)
        check_facts(pickle.loads(pickle.dumps(refusal.value)).metadata)
    assert client.tokenize("Hi", model="big")


def test_grpcurl_shows_the_trailers(site, spent):
    command = [
        require("grpcurl"),
        "-plaintext",
        "-v",
        "-H",
        f"authorization: Bearer {secret(spent)}",
    ]
    command += ["-d", '{"spec": {"model": "big", "prompt": "Hi"}}', site.door.grpc_address]
    ran = subprocess.run([*command, "tokenloom.v1.GenerateService/Stream"], capture_output=True)

    assert b"ResourceExhausted" in ran.stderr and b"x-ratelimit-limit-tokens: 10" in ran.stdout


def test_embeddings_scores_and_cancelled_answers_are_charged(site):
    teams = embeds, reranks, leaves = [site.poor_team() for _ in range(3)]
    site.grpc(reranks).rerank("Hi", [LONG], model="big")
    site.grpc(embeds).embed([LONG], model="big")
    site.grpc(leaves).complete(LONG, model="big").cancel()

    assert [complete(site.door, name).status_code for name in teams] == [429] * 3


def test_a_refused_request_costs_nothing(site):
    reply = complete(site.door, site.poor_team(), prompt=LONG, top_p=9)

    assert (reply.status_code, reply.headers["x-ratelimit-remaining-tokens"]) == (400, "10")


@pytest.mark.slow
def test_clients_at_their_defaults_wait_and_succeed(site):
    options = {"api_key": secret("fast-refill")}
    chat = openai.OpenAI(base_url=f"{site.door.url}/v1", **options).chat.completions
    messages = anthropic.Anthropic(base_url=site.door.url, **options).messages

    def tokens_left():
        reply = site.door.get("/v1/models", headers=bearer("fast-refill"))
        return int(reply.headers["x-ratelimit-remaining-tokens"])

    for client in (chat, messages):
        tokens = eventually(tokens_left) + 1000  # the last client may have overdrawn the bucket
        assert complete(site.door, "fast-refill", prompt=[[9] * (tokens // 2)] * 2).is_success

        assert client.with_raw_response.create(**CHAT).retries_taken == 1


def test_places_are_shared_by_http_and_grpc(site):
    with KeyedStream(site.door.grpc_address, "two") as stream:
        stream.hold(1, "big")
        assert complete(site.door, "two").headers["x-ratelimit-remaining-requests"] == "1"
        accepted = stream.hold(2, "small")[0].accepted

        failed = stream.hold(3, "big")[-1].failed
        assert (failed.code, failed.metadata["retry-after"]) == (pb.CODE_RESOURCE_EXHAUSTED, "1")
        with pytest.raises(openai.RateLimitError, match="max_concurrent"):
            site.door.openai(secret("two")).embeddings.create(model="big", input="Hi")
        assert complete(site.door, "red").status_code == 200
        stream.start(4, spec(max_tokens=5), resume=pb.Resume(accepted=accepted))
        assert stream.until(4)[-1].HasField("finished")  # as if it had lost another gateway

        stream.release(1)
        assert complete(site.door, "two").status_code == 200
    eventually(lambda: free_places(site.door, "two") == 2)


def test_a_request_is_admitted_whole_and_each_choice_takes_a_place(site):
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 3}
    assert len(complete(site.door, "one", **body).json()["choices"]) == 4

    body = {"prompt": "a", "n": 2, "max_tokens": 4000}
    with site.brake(), site.door.stream("/v1/completions", body, headers=bearer("two")) as reply:
        assert reply.headers["x-ratelimit-remaining-requests"] == "0"
        assert complete(site.door, "two").status_code == 429
    eventually(lambda: free_places(site.door, "two") == 2)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["a", ""], "n": 3, "top_p": 9}),
        ("/v1/completions", {"prompt": "a", "model": "nothing"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 4000, "timeout": 0.05}),
        ("/v1/embeddings", {"input": "x" * 5000}),
        ("/v1/embeddings", {"input": "a", "model": "nothing"}),
        ("/v1/score", {"queries": "a", "documents": "x" * 5000}),
    ],
)
def test_a_failure_frees_its_place(site, path, body):
    status = site.door.post(path, body, headers=bearer("one")).status_code

    assert status in (400, 404, 504)
    eventually(lambda: free_places(site.door, "one") == 1)


@pytest.mark.slow
def test_a_failover_is_charged_once_and_keeps_its_salt(cluster, keys_file):
    workers = {worker.address: worker for worker in cluster.workers(2)}
    path = keys_file.write(red={"max_concurrent": 1, "tokens_per_minute": 1})
    gateway = cluster.gateway("--keys-file", path, "--api-keys", secret("old"), "--metrics-port", 0)
    eventually(lambda: len(gateway.workers(headers=bearer("red"))) == 2)
    with KeyedStream(gateway.grpc_address, "red") as stream:
        stream.start(1, spec(LONG, max_tokens=20), window=5)
        workers[stream.until(1, "delta")[0].accepted.worker_address].kill()
        usage = stream.release(1)[-1].finished.usage

    eventually(lambda: Scrape(gateway)("key_generated_tokens_total") == 20)
    assert Scrape(gateway)("failovers_total") == 1
    assert Scrape(gateway)("key_prompt_tokens_total") == usage.prompt_tokens
    assert int(complete(gateway, "red").headers["retry-after"]) <= 60 * (usage.prompt_tokens + 20)
    others = complete(gateway, "old", prompt=LONG).json()["usage"]
    assert others["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_named_key_can_use_an_upstream(cluster, keys_file):
    servers = {}
    for engine in ("vllm", "llamacpp"):
        server = servers[engine] = cluster.enter_context(closing(ScriptedUpstream(owned_by=engine)))
        cluster.worker(engine, "--upstream", server.url, command=[*TOKENLOOM, "worker"])
    path = keys_file.write(red={"min_priority": 5}, poor={"tokens_per_minute": 10})
    gateway = cluster.gateway("--keys-file", path, "--metrics-port", 0)
    eventually(lambda: len(gateway.workers(headers=bearer("red"))) == 2)

    def chat(model, name="red", **fields):
        body = CHAT | {"model": model} | fields
        return gateway.post("/v1/chat/completions", body, headers=bearer(name))

    assert [chat(engine).status_code for engine in servers] == [200, 200]
    assert ["cache_salt" in server.seen[-1].body for server in servers.values()] == [True, False]
    assert chat("llamacpp", cache_salt="mine").json()["error"]["param"] == "cache_salt"
    eventually(lambda: Scrape(gateway)("key_prompt_tokens_total") == 2 * USAGE["prompt_tokens"])
    assert Scrape(gateway)("key_generated_tokens_total") == 2 * USAGE["completion_tokens"]

    servers["vllm"].reply = saying("Hi", usage=None)  # so the prompt is estimated
    long = {"messages": [{"role": "user", "content": LONG * 4}]}
    assert [chat("vllm", "poor", **long).status_code for _ in range(2)] == [200, 429]
