"""Bad input gets a 4xx that names the field, before any 200, and harms no other stream."""

import gzip
import json
import zlib

import pytest

from harness.stub_worker import script

HI = [{"role": "user", "content": "Hi"}]
AUDIO = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}

LINKS = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(1800)}
CHAIN = {"$ref": "#/$defs/d0", "$defs": LINKS | {"d1800": {"type": "null"}}}


def user(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


def schema(value, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value, **more}}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


# The fields, the one at fault, and some of the message.
CASES = [
    ({"messages": None}, "messages", "required"),
    ({"messages": []}, "messages", "not 0"),
    ({"messages": HI * 4097}, "messages", "messages may have 4096 entries, not 4097"),
    ({"messages": 7}, "messages", "list"),
    ({"messages": "Hi", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs", "list"),
    ({"messages": ["Hi"]}, "messages[0]", "role and content"),
    ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role", "wizard"),
    (user(None), "messages[0].content", "string"),
    (user([AUDIO]), "messages[0].content", "input_audio"),
    (user([{"type": "text"}]), "messages[0].content", "parts"),
    (user("ok \ud83e"), "messages[0].content", "surrogate '\\ud83e'"),
    (user("Hi", function_call={"name": "f"}), "messages[0]", "function_call"),
    (user("Hi", tool_calls=[{"function": {"name": "f"}}]), "messages[0].tool_calls", "assistant"),
    (user("x" * 5000), "messages", "5020 tokens, and this model's maximum context length is 4096"),
    (user("x" * 5 * 2**20), "messages", "4096"),
    ({"temperature": -1}, "temperature", "-1"),
    ({"temperature": float("nan")}, "temperature", "nan"),
    ({"temperature": "hot"}, "temperature", "number"),
    ({"temperature": True}, "temperature", "number"),
    ({"messages": None, "mesages": HI}, "mesages", "Did you mean messages?"),
    ({"top_p": 1.5}, "top_p", "between 0 and 1"),
    ({"top_k": -(10**30)}, "top_k", "range"),
    ({"min_p": 2}, "min_p", "between"),
    ({"repetition_penalty": 0}, "repetition_penalty", "between"),
    ({"presence_penalty": 3}, "presence_penalty", "between"),
    ({"frequency_penalty": float("inf")}, "frequency_penalty", "between"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"max_tokens": 1.5}, "max_tokens", "integer"),
    ({"max_completion_tokens": -1}, "max_completion_tokens", "at least 0"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "max_tokens"),
    ({"logit_bias": {"271": 1}}, "logit_bias", "271"),
    ({"metadata": {"a": float("inf")}}, "metadata.a", "finite"),
    ({"regex": "a", "guided_regex": "b"}, "guided_regex", "differs"),
    ({"logit_bias": {"1": 1e9}}, "logit_bias", "100"),
    ({"logit_bias": {"go": 1}}, "logit_bias.go", "integer"),
    ({"stop_token_ids": [5000]}, "stop_token_ids", "5000"),
    ({"stop": ["x"] * 65}, "stop", "64"),
    ({"stop": "x" * 1025}, "stop", "1024"),
    ({"stop": [1]}, "stop[0]", "string"),
    ({"n": 100000}, "n", "128"),
    (user("x" * 2**20) | {"n": 128}, "n", "size"),
    ({"n_cmpl": 0}, "n_cmpl", "1"),
    ({"repeat_penalty": 0}, "repeat_penalty", "between"),
    ({"stream_options": 1}, "stream_options", "must be an object"),
    ({"timeout": 0}, "timeout", "above 0"),
    ({"priority": 2**40}, "priority", "range"),
    ({"metadata": nested(200)}, "metadata", "128"),
    ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
    ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "'custom'"),
    (tool(name="two words"), "tools[0].function.name", "letters"),
    (tool(parameters={"type": "string"}), "tools[0].function.parameters", "object"),
    (tool(parameters={"not": {}}, strict=True), "tools[0].function.parameters", "not"),
    ({"tools": tool()["tools"] * 2}, "tools[1].function.name", "repeats"),
    ({"tool_choice": "required"}, "tool_choice", "no tools"),
    ({"tool_choice": "always"}, "tool_choice", "'always'"),
    (tool() | {"tool_choice": {"function": {"name": "g"}}}, "tool_choice", "'g'"),
    (tool() | {"ignore_eos": True}, "ignore_eos", "tools"),
    ({"functions": [{"name": "f"}]}, "functions", "use tools"),
    (schema({"type": "fruit"}), "response_format", "fruit"),
    (schema({"pattern": "(["}, strict=True), "response_format", "cannot be enforced"),
    (schema({"$ref": "#"}), "response_format", "cannot be enforced"),
    (schema({"$ref": "http://127.0.0.1:9/s.json"}), "response_format", "cannot be enforced"),
    (schema({"type": "array", "uniqueItems": True}, strict=True), "response_format", "uniqueItems"),
    (schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format", "minimum"),
    (schema({"default": nested(100)}), "response_format", "64 levels"),
    (schema({"description": "x" * 2**17}), "response_format", "bytes"),
    (schema(CHAIN), "response_format", "chained too deeply"),
    ({"regex": "a?" * 60_000}, "regex", "cannot be enforced: it "),
    (schema({}) | {"regex": "a"}, "regex", "response_format"),
    (schema({}) | {"stop": "}"}, "stop", "structured output"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "schema"),
    ({"regex": "(["}, "regex", "cannot be enforced"),
    ({"regex": "(" * 5000 + ")" * 5000}, "regex", "cannot be enforced"),
    ({"choice": []}, "choice", "at least one"),
    ({"grammar": "start: missing"}, "grammar", "missing"),
    ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "grammar", ""),
    ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs", "may not set"),
    ({"chat_template_kwargs": {"eos_token": "x"}}, "chat_template_kwargs", "may not set"),
    ({"chat_template": "x"}, "chat_template", "not supported"),
    ({"continue_final_message": True}, "continue_final_message", "assistant"),
    ({"prompt": [-1]}, "prompt", "-1"),
    ({"prompt": [2**40]}, "prompt", "range"),
    ({"prompt": []}, "prompt", "at least one"),
    ({"prompt": 7}, "prompt", "string"),
    ({"prompt": ["fine", [271]]}, "prompt", "271"),
    ({"prompt": ["a"] * 65, "n": 2}, "prompt", "128"),
    ({"prompt": [271], "echo": True}, "prompt", "271"),
    ({"prompt": "a", "logprobs": -1}, "logprobs", "20"),
]


@pytest.fixture(scope="module", autouse=True)
def neighbour(mesh):
    """A stream that is live from the first test to the last, and must come out unharmed."""
    options = {"seed": 7, "max_tokens": 1000}
    expected = mesh.client.complete(script(), **options).result()
    generation = mesh.client.complete(script(), **options)
    yield
    assert generation.result().token_ids == expected.token_ids


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fields", "param", "words"), CASES, ids=[case[1] for case in CASES])
def test_refused_by_name(mesh, stream, fields, param, words):
    path, body = (
        ("/v1/completions", {}) if "prompt" in fields else ("/v1/chat/completions", user("Hi"))
    )

    response = mesh.gateway.post(path, content=json.dumps(body | fields | {"stream": stream}))

    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param
    assert error["message"].startswith(param) and words in error["message"]


@pytest.mark.parametrize(
    "body", ["", "{", "[]", "{'a': 1}", "[" * 100_000, b"\xff\xff\xff", "9" * 9999], ids=len
)
def test_a_body_that_is_no_json_object(mesh, body):
    response = mesh.gateway.post("/v1/completions", content=body)

    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_413_and_not_busy(mesh, chunked):
    body = json.dumps({"prompt": "x" * 9 * 2**20}).encode()

    response = mesh.gateway.post("/v1/completions", content=iter([body]) if chunked else body)

    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")
    assert "retry-after" not in response.headers


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("gzip", bytes)]
)
def test_a_compressed_body_is_decoded(mesh, encoding, pack):
    body = json.dumps({"prompt": "Hi", "padding": " " * 300_000}).encode()
    packed, headers = pack(body), {"content-encoding": encoding}

    reply = mesh.gateway.post(
        "/v1/tokenize", content=iter([packed[:9], packed[9:]]), headers=headers
    )

    assert reply.json()["count"] == 3


@pytest.mark.parametrize(
    ("encoding", "body", "status", "words"),
    [
        ("gzip", gzip.compress(b" " * 9 * 2**20), 413, "8"),
        ("gzip", gzip.compress(b"{}")[:-3], 400, "cut short"),
        ("gzip", gzip.compress(b"{}") + b"x", 400, "more follows"),
        ("gzip", b"garbage", 400, "Content-Encoding"),
        ("br", b"\x0b\x01\x80", 400, "gzip and deflate are supported"),
    ],
    ids=["too large", "short", "long", "garbage", "unknown"],
)
def test_a_body_that_cannot_be_decoded(mesh, encoding, body, status, words):
    reply = mesh.gateway.post("/v1/tokenize", content=body, headers={"content-encoding": encoding})

    assert reply.status_code == status and words in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/v1//models", "/v1/models/", "/v1//models/test/stub"])
def test_a_spare_slash_does_no_harm(mesh, path):
    assert '"test/stub"' in mesh.gateway.get(path).text


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/v1", "/v1/models lists"),
        ("/v1/v1/chat/completions", "This client adds /v1 itself"),
        ("/v1/v1/messages", "An Anthropic client's"),
        ("/api/chat", "Ollama"),
        ("/v1/chat/completions/chat/completions", "address followed by /v1"),
        ("/nothing", ""),
    ],
)
def test_a_wrong_path_gets_a_hint_that_fits(mesh, path, hint):
    reply = mesh.gateway.post(path, {})

    given = reply.json()["error"]["message"].partition(". ")[2]
    assert reply.status_code == 404 and hint in given and bool(hint) == bool(given)


def test_unknown_models_and_routes(mesh):
    model = mesh.gateway.post("/v1/completions", {"model": "nope", "prompt": "Hi"})
    route, method = mesh.gateway.post("/chat/completions", {}), mesh.gateway.get("/v1/completions")

    assert (model.status_code, model.json()["error"]["code"]) == (404, "model_not_found")
    assert route.status_code == 404 and "/v1" in route.json()["error"]["message"]
    assert (method.status_code, method.headers["allow"]) == (405, "POST")


def test_a_foreign_origin_is_refused(mesh):
    def status(origin, **headers):
        headers["origin"] = origin
        return mesh.gateway.post("/v1/completions", {"prompt": "Hi"}, headers=headers).status_code

    assert [status(o) for o in ("https://example.com", "null", mesh.gateway.url)] == [403, 403, 200]
    assert status("http://rebound.example", host="rebound.example") == 403
