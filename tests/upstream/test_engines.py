"""Where Ollama, LM Studio, SGLang and strict templates depart from OpenAI's API."""

import json
from contextlib import ExitStack

import openai
import pytest

from tests.support.upstreams.scripted_upstream import Status, chunk, saying
from tokenloom import TokenloomError
from tokenloom.v1 import model_pb2
from tokenloom_gateway.ignored import IGNORED_HEADER

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("fan", "lamp")]
LAMP = {"type": "function", "function": {"name": "lamp"}}
EVERY_ROUTE = ["completions", "embeddings"]


def capabilities(site, model):
    numbers = site.python.describe(model.name).capabilities
    return {model_pb2.Capability.Name(number).partition("_")[2] for number in numbers}


def calling(*names):
    calls = [{"index": i, "function": {"name": n, "arguments": "{}"}} for i, n in enumerate(names)]
    return [chunk(tool_calls=calls), *saying()[1:]]


def lines(*said):
    """A stream of Ollama's own API."""
    last = {"done": True, "done_reason": "stop", "prompt_eval_count": 7, "eval_count": 2}
    return [json.dumps(line).encode() + b"\n" for line in (*said, last)]


def start_ollama(site, ending, *abilities):
    pages = {"/": "Ollama is running", "/api/show": {"capabilities": abilities}}
    routes = [*EVERY_ROUTE, "/api/chat", "/api/generate", "/api/embed"]
    return site.scripted(ending, owned_by="someone", pages=pages, routes=routes)


@pytest.fixture(scope="module")
def ollama(site):
    with ExitStack() as stack:
        yield start_ollama(site, stack, "completion", "tools", "thinking")


def test_instructions_are_merged_for_a_template_that_takes_one_system_turn(site, plain):
    def strict(body):
        late = any(turn["role"] == "system" for turn in body["messages"][1:])
        refusal = Status(400, {"error": {"message": "System message must be at the beginning."}})
        return refusal if late else saying("Fine")

    def sent(*messages):
        plain.server.seen.clear()
        assert site.python.chat(list(messages), model=plain.name).result().text == "Fine"
        return [[turn["content"] for turn in seen.body["messages"]] for seen in plain.server.seen]

    plain.server.reply = strict
    system, developer = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}

    assert sent(system, developer, *HI) == [["A\n\nB", "Hi"]]
    assert sent(system, *HI, developer) == [["A", "Hi", "B"], ["A\n\nB", "Hi"]]


def test_an_unknown_server_is_not_told_to_stop_thinking_and_the_reply_says_so(site, plain):
    body = {"model": plain.name, "messages": HI}

    asked = site.http.post("/v1/chat/completions", body | {"reasoning_effort": "none"})
    by_default = site.http.post("/v1/messages", body | {"max_tokens": 9})

    assert asked.headers[IGNORED_HEADER] == "reasoning_effort"
    assert by_default.status_code == 200 and IGNORED_HEADER not in by_default.headers


def test_calls_are_held_to_the_forced_tool_and_to_one_at_a_time(site, plain):
    def called(reply, **options):
        plain.server.reply = reply
        generation = site.python.chat("Hi", model=plain.name, tools=TOOLS, **options)
        return [call.name for call in generation.result().tool_calls]

    assert called(calling("fan", "lamp")) == ["fan", "lamp"]
    assert called(calling("fan", "lamp"), parallel_tool_calls=False) == ["fan"]
    assert called(calling("lamp", "lamp"), tool_choice=LAMP) == ["lamp"]
    with pytest.raises(TokenloomError, match=r"tool_choice is not.*'fan' instead of 'lamp'"):
        called(calling("fan"), tool_choice=LAMP)


def test_ollama_gets_its_own_form(site, ollama):
    thought, said = {"message": {"thinking": "Hm."}}, {"message": {"content": "x" * 200_000}}
    ollama.server.reply = lines(thought, said)
    call = {"id": "a", "type": "function", "function": {"name": "fan", "arguments": '{"on": 1}'}}
    messages = [
        *HI,
        {"role": "assistant", "reasoning_content": "Warm.", "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "a"},
    ]
    options = {"reasoning_effort": "none", "max_tokens": 9, "seed": 3}

    reply = site.http.post(
        "/v1/chat/completions", {"model": ollama.name, "messages": messages, **options}
    )

    path, _, body = ollama.server.seen[-1]
    assert (path, body["think"], body["truncate"]) == ("/api/chat", False, False)
    assert body["options"] == {"temperature": 1, "top_p": 1, "seed": 3, "num_predict": 9}
    _, assistant, tool = body["messages"]
    assert (assistant["thinking"], tool["tool_name"]) == ("Warm.", "fan")
    assert assistant["tool_calls"][0]["function"] == {"name": "fan", "arguments": {"on": 1}}
    message = reply.json()["choices"][0]["message"]
    assert (message["reasoning_content"], len(message["content"])) == ("Hm.", 200_000)
    assert reply.json()["usage"]["total_tokens"] == 9 and IGNORED_HEADER not in reply.headers

    ollama.server.reply = lines({"response": " there"})
    assert site.python.complete("Hi", model=ollama.name).result().text == " there"
    path, _, body = ollama.server.seen[-1]
    assert (path, body["prompt"], body["raw"]) == ("/api/generate", "Hi", True)


def test_what_ollama_cannot_do_is_refused_by_name(site, ollama):
    def refused(reply, **fields):
        ollama.server.reply = reply
        with pytest.raises(openai.BadRequestError) as refusal:
            site.openai.chat.completions.create(model=ollama.name, messages=HI, **fields)
        return refusal.value.code, refusal.value.param

    words = lines({"message": {"content": "No."}})
    too_long = Status(400, {"error": "the input length exceeds the context length"})

    assert "EMBED" not in capabilities(site, ollama)
    assert refused(words, logit_bias={"1": 5}) == ("unsupported_parameter", "logit_bias")
    assert refused(too_long) == ("context_length_exceeded", "messages")
    assert refused(words, tools=TOOLS, tool_choice=LAMP) == ("unsupported_parameter", "tool_choice")
    assert [tool["function"]["name"] for tool in ollama.server.seen[-1].body["tools"]] == ["lamp"]


def test_ollamas_calls_and_errors_are_read(site, ollama):
    calls = [{"function": {"name": name, "arguments": {"on": 1}}} for name in ("fan", "lamp")]
    ollama.server.reply = lines({"message": {"content": "Sure.", "tool_calls": calls}})
    options = {"tools": TOOLS, "tool_choice": "required"}

    result = site.python.chat("Hi", model=ollama.name, **options).result()

    assert (result.text, result.finish_reason) == ("", "tool_calls")
    assert [(c.name, json.loads(c.arguments)) for c in result.tool_calls] == [
        ("fan", {"on": 1}),
        ("lamp", {"on": 1}),
    ]
    ollama.server.reply = lines({"message": {"content": "Half"}}, {"error": "runner has stopped"})
    with pytest.raises(TokenloomError, match=r"cannot be resumed.*runner has stopped"):
        site.python.chat("Hi", model=ollama.name).result()


@pytest.mark.slow
def test_ollama_embeds_without_cutting_and_only_with_a_model_for_that(site, ending):
    model = start_ollama(site, ending, "embedding")
    model.server.reply = Status(200, {"embeddings": [[0.0, 1.0]], "prompt_eval_count": 1})

    assert capabilities(site, model) == {"EMBED"}
    assert [list(v) for v in site.python.embed("pear", model=model.name)] == [[0, 1]]
    assert model.server.seen[-1].body["truncate"] is False


@pytest.mark.slow
def test_ollama_behind_a_proxy_for_v1_is_not_given_a_prompt_to_wrap(site, ending):
    model = site.scripted(ending, owned_by="library", routes=EVERY_ROUTE)
    messages = [*HI, {"role": "assistant", "content": "Yes?", "reasoning": "Hm."}, *HI]

    site.python.chat(messages, model=model.name, reasoning_effort="none").result()

    body = model.server.seen[-1].body
    assert (body["reasoning_effort"], body["messages"]) == ("none", messages)
    with pytest.raises(TokenloomError, match="prompt is not supported"):
        site.python.complete("Hi", model=model.name)


@pytest.mark.slow
def test_lm_studio_gets_json_and_a_forced_tool_in_forms_that_it_takes(site, ending):
    def lm_studio(body):
        if body.get("response_format", {}).get("type") == "json_object":
            return Status(400, {"error": "'response_format.type' must be 'json_schema' or 'text'"})
        if isinstance(body.get("tool_choice"), dict):
            return Status(400, {"error": "Invalid tool_choice type: 'object'"})
        return calling(body["tools"][0]["function"]["name"]) if "tools" in body else saying("{}")

    model = site.scripted(ending, owned_by="organization_owner")
    model.server.reply = lm_studio

    def answer(**fields):
        reply = site.openai.chat.completions.create(model=model.name, messages=HI, **fields)
        return reply.choices[0].message

    assert answer(response_format={"type": "json_object"}).content == "{}"
    assert answer(tools=TOOLS, tool_choice=LAMP).tool_calls[0].function.name == "lamp"
    assert model.server.seen[-1].body["tool_choice"] == "required"


@pytest.mark.slow
def test_sglang_offers_what_its_model_can_and_takes_anthropics_budget_as_a_hint(site, ending):
    def start(route, generates):
        pages = {route: {"is_generation": generates}}
        return site.scripted(ending, owned_by="sglang", routes=EVERY_ROUTE, pages=pages)

    chats, embeds = start("/model_info", True), start("/get_model_info", False)
    thinking = {"type": "enabled", "budget_tokens": 1024}

    reply = site.http.post(
        "/v1/messages",
        {"model": chats.name, "messages": HI, "max_tokens": 2000, "thinking": thinking},
    )

    assert capabilities(site, embeds) == {"EMBED"}
    assert capabilities(site, chats) & {"CHAT", "EMBED"} == {"CHAT"}
    assert (reply.status_code, reply.headers[IGNORED_HEADER]) == (200, "thinking.budget_tokens")


@pytest.mark.slow
def test_vllm_reranks_and_what_it_is_not_sent_is_refused_by_name(site, ending, plain):
    model = site.scripted(ending, owned_by="vllm", routes=["rerank"])
    results = [{"index": 1, "relevance_score": 0.75}, {"index": 0, "relevance_score": 0.25}]
    model.server.reply = Status(200, {"results": results, "usage": {"total_tokens": 9}})
    body = {"model": model.name, "query": "q", "documents": ["a", "b"]}

    def refusal(**fields):
        return site.http.post("/v2/rerank", body | fields).json()["message"]

    reply = site.http.post("/v2/rerank", body).json()

    assert (reply["results"], reply["usage"]["total_tokens"]) == (results, 9)
    assert model.server.seen[-1].body["truncate_prompt_tokens"] == -1
    assert capabilities(site, model) == {"RERANK"}
    assert refusal(max_chunks_per_doc=2).startswith("max_chunks_per_doc is not supported")
    assert "one score for each of 3" in refusal(documents=["a", "b", "c"])
    assert "cannot rerank" in refusal(model=plain.name)
    model.server.reply = Status(400, {"message": "This model's maximum context length is 9"})
    assert refusal().startswith("documents too long for the context")
