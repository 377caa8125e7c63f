"""TGI's routes, with its own client and huggingface_hub's."""

import json
import re

import pytest
import text_generation
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from text_generation import errors
from text_generation.types import Grammar

from harness.cluster import eventually
from harness.models.vocabulary import BOS, EOS, ID, byte_ids
from harness.stub_worker import script
from harness.tools import TOOLS, call, saying


@pytest.fixture(scope="module")
def tgi(mesh):
    return text_generation.Client(mesh.gateway.url, timeout=60)


@pytest.fixture(scope="module")
def hub(mesh):
    return InferenceClient(mesh.gateway.url, token="none", provider="hf-inference")


def generate(mesh, inputs="Hi", **parameters):
    body = {"inputs": inputs, "parameters": {"details": True, "max_new_tokens": 8} | parameters}
    return mesh.gateway.post("/generate", body)


@pytest.mark.parametrize(
    ("options", "reason", "texts"),
    [
        ({}, "eos_token", ["a", "", "", "鲸", "H", "A", "!", "</s>"]),
        ({"stop_sequences": ["HA"]}, "stop_sequence", ["a", "", "", "鲸", "H", "A"]),
        ({"max_new_tokens": 1}, "length", ["a"]),
    ],
)
def test_one_event_a_token_and_only_the_last_has_the_text(tgi, options, reason, texts):
    whole = tgi.generate(script("a鲸HA!"), top_n_tokens=2, **options)
    events = list(tgi.generate_stream(script("a鲸HA!"), top_n_tokens=2, **options))

    assert [event.token for event in events] == whole.details.tokens
    assert [event.top_tokens for event in events] == whole.details.top_tokens
    assert [event.token.text for event in events] == texts
    assert whole.generated_text == "".join(e.token.text for e in events if not e.token.special)
    assert [e.generated_text for e in events] == [None] * (len(texts) - 1) + [whole.generated_text]
    for details in (whole.details, events[-1].details):
        assert (details.finish_reason, details.generated_tokens, details.seed) == (
            reason,
            len(texts),
            None,
        )


def test_a_stop_string_stays_in_the_text(tgi):
    assert (
        tgi.generate(script([ID["go!HALTx"]]), stop_sequences=["HALT"]).generated_text == "go!HALT"
    )


def test_prefill_has_one_bos_and_truncate_keeps_it_and_the_end(tgi):
    def prefill(text, **options):
        details = tgi.generate(text, decoder_input_details=True, **options).details
        assert details.prefill[0].logprob is None
        return [token.id for token in details.prefill]

    assert prefill("<s>hi") == prefill("hi") == prefill("hi", truncate=99) == [BOS, *byte_ids("hi")]
    assert prefill("x" * 10**6 + "end", truncate=4) == [BOS, *byte_ids("end")]
    assert len(prefill("x" * 5000, truncate=9000, max_new_tokens=96)) == 4000


def test_greedy_unless_something_asks_for_sampling(mesh):
    def details(**parameters):
        return generate(mesh, **parameters).json()["details"]

    greedy = details()
    for neutral in (
        {"temperature": 0, "do_sample": True},
        {"top_p": 1},
        {"top_k": 0},
        {"seed": None},
    ):
        assert details(**neutral, unknown=1) == greedy
    for sampling in ({"do_sample": True}, {"temperature": 0.9}, {"typical_p": 0.5}, {"top_k": 9}):
        sampled = details(**sampling)
        assert sampled == details(**sampling, seed=sampled["seed"]) != greedy


def test_best_of_and_grammars(tgi):
    best = tgi.generate("Hi", do_sample=True, best_of=3, max_new_tokens=5).details
    by_regex = tgi.generate("Hi", grammar=Grammar(type="regex", value=r"\d{3}"))
    by_schema = tgi.generate("Hi", grammar=Grammar(type="json", value={"enum": [[1], [2]]}))

    totals = [sum(t.logprob for t in s.tokens) for s in (best, *best.best_of_sequences)]
    assert len(totals) == 3 and totals[0] == max(totals)
    assert re.fullmatch(r"\d{3}", by_regex.generated_text)
    assert json.loads(by_schema.generated_text) in ([1], [2])


def test_errors_are_the_clients_own(tgi, hub):
    with pytest.raises(errors.ValidationError, match="inputs too long"):
        list(tgi.generate_stream("x" * 5000))
    with pytest.raises(errors.ValidationError, match="watermark"):
        tgi.generate("Hi", watermark=True)
    with pytest.raises(errors.GenerationError, match="NaN"):
        list(tgi.generate_stream(script("abc", fault="nan", after=2)))
    with pytest.raises(ValidationError, match="top_p"):
        hub.text_generation("Hi", top_p=2.0)


def test_both_clients_chat(tgi, hub):
    messages = saying("Hello")

    answers = [
        tgi.chat(messages).choices[0].message.content,
        "".join(chunk.choices[0].delta.content for chunk in tgi.chat(messages, stream=True)),
        hub.chat_completion(messages).choices[0].message.content,
        "".join(
            c.choices[0].delta.content or "" for c in hub.chat_completion(messages, stream=True)
        ),
    ]

    assert answers == ["Hello"] * 4


def test_the_old_client_streams_a_tool_that_it_names(tgi):
    chunks = tgi.chat(saying(call(sku=7)), tools=TOOLS, tool_choice="lookup", stream=True)

    calls = [piece for chunk in chunks if (piece := chunk.choices[0].delta.tool_calls)]

    assert calls[0].function.name == "lookup"
    assert "".join(piece.function.arguments for piece in calls) == '{"sku": 7}'


def test_a_schema_with_properties_means_an_object(tgi):
    grammar = Grammar(type="json", value={"properties": {"a": {"const": 1}}, "required": ["a"]})

    assert tgi.generate(script("12345"), grammar=grammar).generated_text.startswith('{"a":')


def test_the_hubs_client(hub):
    prompt = script("Yes")
    events = list(hub.text_generation(prompt, stream=True, details=True, return_full_text=False))
    regex = {"type": "regex", "value": "ab"}

    assert hub.text_generation(prompt) == prompt + "Yes"  # as TGI does for a causal model on POST /
    assert [e.token.id for e in events] == [*byte_ids("Yes"), EOS] and events[
        -1
    ].generated_text == "Yes"
    assert (
        hub.chat_completion(saying("ab"), response_format=regex).choices[0].message.content == "ab"
    )
    assert hub.get_endpoint_info()["max_total_tokens"] == 4096 and hub.health_check()


def test_headers_and_tokenizing(mesh):
    headers = generate(mesh, "鲸").headers
    tokens = mesh.gateway.post("/tokenize", {"inputs": "鲸a"}).json()
    chat = mesh.gateway.post(
        "/chat_tokenize", {"messages": [{"role": "user", "content": "Hi"}]}
    ).json()

    assert (headers["x-prompt-tokens"], headers["x-generated-tokens"]) == ("4", "8")
    assert int(headers["x-total-time"]) >= int(headers["x-inference-time"])
    assert tokens[1] == {"id": byte_ids("鲸")[0], "text": "鲸", "start": 0, "stop": 3}
    assert tokens[-1] == {"id": byte_ids("a")[0], "text": "a", "start": 3, "stop": 4}
    assert "".join(token["text"] for token in chat["tokenize_response"]) == chat["templated_text"]
    assert chat["templated_text"].endswith("Hi<|im_end|>\n<|im_start|>assistant\n")


def test_several_models_and_none(cluster):
    gateway = cluster.gateway("--default-model", "org/b", healthy=False)
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
    refusal = gateway.post("/", body)
    a, b = cluster.worker("--model", "org/a"), cluster.worker("--model", "org/b")
    eventually(lambda: len(gateway.workers()) == 2)

    def served_by(path, body=body):
        return gateway.post(path, body).headers["x-tokenloom-worker"]

    chat = {"model": "tgi", "messages": saying("a")}
    assert (refusal.status_code, refusal.json()["error_type"]) == (424, "generation")
    assert served_by("/generate") == served_by("/v1/chat/completions", chat) == b.address
    assert served_by("/models/org/a") == served_by("/models/a/generate_stream") == a.address
    assert served_by("/models/org/a/v1/chat/completions", chat) == a.address
    assert (
        served_by("/", body | {"parameters": {"adapter_id": "a", "max_new_tokens": 1}}) == a.address
    )
    assert gateway.get("/models/a/info").json()["model_id"] == "org/a"
    assert gateway.get("/v1/models").json()["data"][0]["id"] == "org/b"
    assert served_by("/models/a//generate") == a.address
    assert [gateway.get(f"/models/{name}/health").status_code for name in "ac"] == [200, 503]
    assert gateway.post("/models/c/generate", body).status_code == 404
