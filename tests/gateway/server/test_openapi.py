"""The OpenAPI description is true."""

import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from harness.stub_worker import script
from harness.tools import BUSY_ANSWER, FUNCTION, PARAMETERS, TOOLS, saying

BUSY = {"messages": saying(BUSY_ANSWER)}
ALL_DETAILS = {
    "max_new_tokens": 2,
    "decoder_input_details": True,
    "top_n_tokens": 1,
    "top_k": 5,
    "best_of": 2,
}
BODIES = {
    "/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}]},
    "/v2/rerank": {"query": "a", "documents": ["b"]},
    "/rerank": {"query": "a", "texts": ["b"], "return_text": True},
    "/v1/score": {"queries": "a", "documents": ["b"]},
    "/classify": {"input": "a"},
    "/v1/chat/completions": BUSY | {"tools": TOOLS, "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"prompt": "Hi", "echo": True, "logprobs": 1},
    "/v1/responses": {"input": script(BUSY_ANSWER), "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": BUSY | {"tools": [{"name": "lookup", "input_schema": PARAMETERS}]},
    "/v1/messages/count_tokens": BUSY,
    "/api/v1/chat/completions": BUSY,
    "/api/v1/token_check": {"prompts": [{"model": "stub", "prompt": "Hi", "max_tokens": 1}]},
    "/": {"inputs": "Hi", "parameters": {"max_new_tokens": 2}},
    "/generate": {"inputs": "Hi", "parameters": ALL_DETAILS},
    "/tokenize": {"inputs": "Hi"},
    "/chat_tokenize": BUSY,
    "/v1/embeddings": {"input": "Hi"},
    "/v1/tokenize": {"prompt": "Hi"},
    "/v1/detokenize": {"tokens": [9]},
}


@pytest.fixture(scope="module")
def spec(mesh):
    return mesh.gateway.get("/openapi.json").json()


@pytest.mark.parametrize("path", BODIES)
def test_a_full_request_and_its_reply_fit_their_schemas(mesh, spec, path):
    operation, reply = spec["paths"][path]["post"], mesh.gateway.post(path, BODIES[path])

    assert reply.status_code == 200
    for value, part in (
        (BODIES[path], operation["requestBody"]),
        (reply.json(), operation["responses"]["200"]),
    ):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": spec["components"]})


def test_the_page_is_served(mesh, spec):
    assert "/openapi.json" in mesh.gateway.get("/docs").text
    assert {path for path, methods in spec["paths"].items() if "post" in methods} == {
        *BODIES,
        "/generate_stream",
        *("/v1/files", "/v1/batches", "/v1/batches/{batch_id}/cancel"),
        "/v1/responses/{response_id}/cancel",
    }


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(cluster, tmp_path):
    cluster.workers(1, "--max-model-len", 64)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    # A `timeout` that has passed is rightly a 504.
    hooks = """
import schemathesis
@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body.pop("timeout", None)
"""
    (tmp_path / "hooks.py").write_text(hooks)
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{cluster.gateway().url}/openapi.json",
    ]
    options = ["--checks", checks, "--phases", "fuzzing", "--max-examples", "15", "--seed", "1"]

    done = subprocess.run(
        [*command, *options],
        cwd=tmp_path,
        env={"SCHEMATHESIS_HOOKS": "hooks"},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
