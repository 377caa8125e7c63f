"""One trace and one request id, from the caller to the engine."""

import json
import logging
import secrets
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from harness.cluster import Cluster, eventually, free_port, run
from harness.loads.streams import channel_to, spec
from harness.stub_worker import script
from tests.support.telemetry import Collector, Scrape, json_lines
from tokenloom.v1.generate_pb2 import CompleteRequest
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub
from tokenloom_service.telemetry.logs import JsonFormatter, TextFormatter

SHORT = {"prompt": "Hi", "max_tokens": 3}
LONG = {"prompt": "private question" + script("private answer " * 4), "max_tokens": 60}
ON_A_WORKER = {"worker generation": ["prepare", "queue", "prefill", "decode"]}


def caller():
    trace, span, request_id = secrets.token_hex(16), secrets.token_hex(8), secrets.token_hex(4)
    headers = {"traceparent": f"00-{trace}-{span}-01", "x-request-id": request_id}
    return SimpleNamespace(trace=trace, span=span, request_id=request_id, headers=headers)


@pytest.fixture(scope="module")
def traced():
    """Each of the two failovers uses a worker up."""
    with closing(Collector()) as collector:
        env = {
            "TOKENLOOM_OTLP_ENDPOINT": collector.url,
            "TOKENLOOM_LOG_FORMAT": "json",
            "TOKENLOOM_METRICS_LISTEN_PORT": "0",
            "TOKENLOOM_MESH_TOKEN": "token",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        with Cluster(env=env) as cluster:
            workers, gateway = {w.address: w for w in cluster.workers(3)}, cluster.gateway()
            eventually(lambda: len(gateway.workers()) == 3)
            yield SimpleNamespace(
                collector=collector, workers=workers, gateway=gateway, brake=cluster.brake
            )


def worker_lines(traced, request_id):
    return [line for worker in traced.workers.values() for line in json_lines(worker, request_id)]


@pytest.mark.parametrize(
    ("signal", "cause", "first_attempt"),
    [("kill", "lost", "attempt"), ("terminate", "handoff", {"attempt": [ON_A_WORKER]})],
)
def test_a_failover_stays_in_one_trace_and_under_one_id(traced, signal, cause, first_attempt):
    me, collector = caller(), traced.collector

    with ExitStack() as stack:
        with traced.brake(after=3):
            stream = traced.gateway.stream("/v1/completions", LONG, headers=me.headers)
            reply = stack.enter_context(stream)
            next(lines := reply.iter_lines())
            getattr(traced.workers[reply.headers["x-tokenloom-worker"]].process, signal)()
            eventually(lambda: json_lines(traced.gateway, me.request_id))  # that it has moved
        assert "data: [DONE]" in list(lines)

    attempts = [first_attempt, {"attempt": [ON_A_WORKER]}]
    tree = [{"POST /v1/completions": [{"generation": attempts}]}]
    eventually(lambda: collector.tree(me.span) == tree)
    spans = {span.name: span for span in collector.spans if span.trace == me.trace}
    assert {span.attributes["tokenloom.request_id"] for span in spans.values()} == {me.request_id}
    assert {span.service for span in spans.values()} == {"tokenloom-gateway", "tokenloom-worker"}
    assert spans["generation"].attributes["tokenloom.failovers"] == 1
    assert spans["generation"].start < spans["decode"].start < spans["generation"].end
    left, answered = json_lines(traced.gateway, me.request_id)
    assert left["message"].endswith("left its worker") and answered["status"] == 200
    (last,) = [line for line in worker_lines(traced, me.request_id) if line["outcome"] == "length"]
    assert last["resumed_tokens"] == left["generated_tokens"] == 60 - last["generated_tokens"]
    assert last["trace_id"] == answered["trace_id"] == me.trace
    assert Scrape(traced.gateway)("failovers_total", cause=cause) == 1
    logs = "".join(service.log for service in (traced.gateway, *traced.workers.values()))
    assert b"private" not in collector.received and "private" not in logs


def test_a_grpc_call_is_traced_from_its_metadata(traced):
    me = caller()

    with channel_to(traced.gateway.grpc_address) as channel:
        request = CompleteRequest(spec=spec(max_tokens=2))
        GenerateServiceStub(channel).Complete(request, metadata=tuple(me.headers.items()))

    tree = [{"generation": [{"attempt": [ON_A_WORKER]}]}]
    eventually(lambda: traced.collector.tree(me.span) == tree)
    assert json_lines(traced.gateway, me.request_id) and worker_lines(traced, me.request_id)


def gen_ai_of(traced, me, name):
    (span,) = eventually(
        lambda: [s for s in traced.collector.spans if (s.trace, s.name) == (me.trace, name)]
    )
    named = span.attributes.items()
    return {key.removeprefix("gen_ai."): value for key, value in named if key.startswith("gen_ai.")}


def test_a_generation_follows_the_gen_ai_conventions_without_its_texts(traced):
    me, messages = caller(), [{"role": "user", "content": "private question"}]
    sampling = {"max_tokens": 3, "temperature": 0.5, "top_k": 4, "seed": 7}
    body = {"model": "stub", "messages": messages, "stop": "private stop", **sampling}

    usage = traced.gateway.post("/v1/chat/completions", body, headers=me.headers).json()["usage"]

    attributes = gen_ai_of(traced, me, "generation")
    assert attributes.pop("response.time_to_first_chunk") > 0
    assert attributes == {
        "operation.name": "chat",
        "provider.name": "tokenloom",
        "output.type": "text",
        "request.model": "stub",
        **{f"request.{name}": value for name, value in sampling.items()},
        "response.model": "stub",
        "response.finish_reasons": ["length"],
        "usage.input_tokens": usage["prompt_tokens"],
        "usage.cache_read.input_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "usage.output_tokens": 3,
        "usage.reasoning.output_tokens": 0,
    }
    assert b"private" not in traced.collector.received


def test_a_seed_that_is_too_large_for_a_span_costs_only_its_attribute(traced):
    me = caller()

    traced.gateway.post("/v1/completions", SHORT | {"seed": 2**64 - 1}, headers=me.headers)

    attributes = gen_ai_of(traced, me, "generation")
    assert attributes["operation.name"] == "text_completion" and "request.seed" not in attributes


def test_an_embedding_is_traced_and_logged_too(traced):
    me = caller()

    reply = traced.gateway.post("/v1/embeddings", {"input": "Hi"}, headers=me.headers).json()

    eventually(lambda: traced.collector.tree(me.span) == [{"POST /v1/embeddings": ["Embed"]}])
    assert [line["outcome"] for line in worker_lines(traced, me.request_id)] == ["ok"]
    assert gen_ai_of(traced, me, "Embed") == {
        "operation.name": "embeddings",
        "provider.name": "tokenloom",
        "request.model": "stub",
        "response.model": "stub",
        "usage.input_tokens": reply["usage"]["prompt_tokens"],
        "embeddings.dimension.count": len(reply["data"][0]["embedding"]),
    }


def test_unusable_headers_are_replaced_and_a_refusal_quotes_nothing(traced):
    headers = {"x-request-id": "private id", "traceparent": "private", "tracestate": b"\xff"}

    reply = traced.gateway.post("/v1/completions", SHORT | {"model": "private"}, headers=headers)

    (line,) = eventually(lambda: json_lines(traced.gateway, reply.headers["x-request-id"]))
    assert (line["status"], line["reason"]) == (404, "model_not_found")
    eventually(lambda: sum(span.trace == line["trace_id"] for span in traced.collector.spans) == 2)
    assert b"private" not in traced.collector.received and "private" not in traced.gateway.log


def test_text_logs_carry_the_id_with_no_collector(mesh):
    request_id = mesh.gateway.post("/v1/completions", SHORT).headers["x-request-id"]

    assert mesh.gateway.logged(f"request {request_id} POST /v1/completions status=200")
    assert mesh.worker.logged(f"request {request_id} ended outcome=length")


def test_a_collector_that_is_down_holds_nothing_up(cluster, mesh):
    cluster.registries = [mesh.registry]
    endpoint = f"http://127.0.0.1:{free_port()}"
    gateway = cluster.gateway("--otlp-endpoint", endpoint, "--no-request-log")

    assert gateway.post("/v1/completions", SHORT).status_code == 200
    gateway.process.terminate()

    assert gateway.wait() == 0 and "POST" not in gateway.log


def test_an_endpoint_without_a_scheme_is_refused():
    done = run("gateway", "--otlp-endpoint", "127.0.0.1:4317", "--log-format", "json")

    assert done.returncode == 1 and "http://HOST:PORT" in json.loads(done.stderr)["message"]


def test_text_cannot_forge_a_line_or_steer_a_terminal():
    text = "é\n12:00:00 worker: forged\r\x1b[2J\u2028%s"
    try:
        raise ValueError(text)
    except ValueError:
        record = logging.makeLogRecord({"msg": "%s", "args": (text,), "exc_info": sys.exc_info()})

    first, *rest = TextFormatter("worker").format(record).splitlines()
    (as_json,) = JsonFormatter("worker").format(record).splitlines()

    assert first.endswith(r"é\n12:00:00 worker: forged\r\x1b[2J\u2028%s")
    assert all(line.startswith("  ") and line.isprintable() for line in rest)
    assert json.loads(as_json)["message"] == text
