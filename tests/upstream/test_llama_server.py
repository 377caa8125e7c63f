"""A real llama-server gives the same answers through the mesh as it gives directly."""

import json
import signal
from itertools import islice
from types import SimpleNamespace

import httpx2
import openai
import pytest
import text_generation

from harness.cluster import DIRECT, eventually, free_port, run
from tests.support.programs import require
from tests.support.upstreams.gguf_model import smollm_gguf
from tokenloom import TokenloomError
from tokenloom.v1 import model_pb2

KEY = "the-upstream-key"
CONTEXT = 1024
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 10}
COUNTING = "1, 2, 3, 4,"
# SmolLM2's own template has no tools.
TEMPLATE = """{% if tools %}<|im_start|>system
Call a tool with <tool_call>. {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or '' }}{% for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="module")
def llama(site):
    port = free_port()
    command = [require("llama-server"), "--model", smollm_gguf(), "--port", port, "--api-key", KEY]
    command += ["--ctx-size", 2 * CONTEXT, "--parallel", 2, "--threads", 1, "--cache-ram", 0]
    command += ["--no-cache-prompt"]  # a cached prefix changes its logits

    def start(*flags):
        llama.server = site.start([*command, *flags])
        site.await_state(llama.worker, "ready")

    url = f"http://127.0.0.1:{port}"
    llama = SimpleNamespace(url=url, start=start, command=command)
    llama.direct = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    llama.worker = site.front("smol", f"{url}/v1", env={"TOKENLOOM_UPSTREAM_API_KEY": KEY})
    start()
    yield llama
    llama.worker.kill()
    llama.server.kill()


def busy_slots(llama):
    headers = {"authorization": f"Bearer {KEY}"}
    slots = httpx2.get(f"{llama.url}/slots", headers=headers, **DIRECT).json()
    return sum(slot["is_processing"] for slot in slots)


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens


def test_describe_tells_what_this_server_has(site, llama):
    model = site.python.describe("smol")

    names = {model_pb2.Capability.Name(number).partition("_")[2] for number in model.capabilities}
    assert names == {"CHAT", "COMPLETION", "OUTPUT_FORMAT", "LOGPROBS", "RESUME_TEXT"}
    assert (model.context_length, model.vocab_size) == (CONTEXT, 49152)
    assert (model.defaults.temperature, model.defaults.top_k) == (0.8, 40)
    assert site.listed(llama.worker)["max_running"] == 2
    with pytest.raises(TokenloomError, match=r"tools is not supported.*template"):
        site.python.chat("Hi", model="smol", tools=[{"name": "look"}])


def test_every_chat_dialect_gives_the_direct_answer(site, llama):
    direct = llama.direct.chat.completions.create(messages=QUESTION, **GREEDY)
    text, usage = direct.choices[0].message.content, counts(direct.usage)
    assert "Paris" in text

    *chunks, last = site.openai.chat.completions.create(
        messages=QUESTION, **GREEDY, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert chunks[-1].choices[0].finish_reason == direct.choices[0].finish_reason
    assert counts(last.usage) == usage and len(chunks) > 5

    response = site.openai.responses.create(
        model="smol", input=QUESTION, temperature=0, max_output_tokens=10
    )
    assert (response.output_text, response.usage.input_tokens) == (text, usage[0])

    messages = site.http.anthropic().messages
    given = {"model": "smol", "max_tokens": 10, "extra_body": {"temperature": 0}}
    with messages.stream(messages=QUESTION, **given) as stream:
        message = stream.get_final_message()
    assert message.content[0].text == text
    assert (message.usage.input_tokens, message.usage.output_tokens) == usage

    result = site.client(site.http.grpc_address).chat(QUESTION, **GREEDY).result()
    assert (result.text, counts(result.usage)) == (text, usage)


def test_completions_and_tgi_have_its_text_and_logprobs(site, llama):
    body = {"prompt": COUNTING, **GREEDY, "max_tokens": 4, "logprobs": 2}
    (direct,) = llama.direct.completions.create(**body).choices
    theirs = direct.logprobs.model_extra["content"]
    tgi = text_generation.Client(f"{site.http.url}/models/smol", timeout=60)

    (ours,) = site.openai.completions.create(**body).choices
    whole = tgi.generate(COUNTING, max_new_tokens=4)
    events = list(tgi.generate_stream(COUNTING, max_new_tokens=4))

    assert ours.text == whole.generated_text == events[-1].generated_text == direct.text
    assert ours.logprobs.token_logprobs == pytest.approx([t["logprob"] for t in theirs], abs=1e-5)
    assert [len(top) for top in ours.logprobs.top_logprobs] == [2] * 4
    assert [token.id for token in whole.details.tokens] == [token["id"] for token in theirs]
    assert "".join(event.token.text for event in events) == direct.text
    assert (events[-1].details.generated_tokens, whole.details.finish_reason) == (4, "length")


def test_a_continued_word_keeps_a_token_that_repeats_it(site, llama):
    messages = [*QUESTION, {"role": "assistant", "content": "1"}]
    options = GREEDY | {"max_tokens": 2, "logit_bias": {33: 100}}  # the token "1"

    assert site.python.chat(messages, continue_final_message=True, **options).result().text == "11"


def test_a_seed_gives_its_sample_and_choices_differ(site, llama):
    body = {"model": "smol", "prompt": "Once", "max_tokens": 8, "temperature": 1.5, "seed": 5}
    direct = llama.direct.completions.create(**body, extra_body={"top_k": 9, "repeat_penalty": 9})

    ours = site.openai.completions.create(**body, extra_body={"top_k": 9, "repetition_penalty": 9})
    several = site.openai.completions.create(**body, n=3)  # more than it has slots

    assert ours.choices[0].text == direct.choices[0].text != several.choices[0].text
    assert len({choice.text for choice in several.choices}) == 3


def test_a_stop_string_is_named_and_keeps_the_usage(site, llama):
    direct = llama.direct.completions.create(prompt=COUNTING, stop=[", 6"], **GREEDY)

    result = site.python.complete(COUNTING, stop=["never", ", 6"], **GREEDY).result()

    assert result.text == direct.choices[0].text == " 5"
    assert (result.finish_reason, result.stop) == ("stop_string", ", 6")
    assert counts(result.usage) == counts(direct.usage)


def test_formats_are_enforced_on_both_routes_or_refused(site, llama):
    schema = {"type": "object", "properties": {"big": {"type": "boolean"}}, "required": ["big"]}
    options = GREEDY | {"max_tokens": 40, "json_schema": schema | {"additionalProperties": False}}

    for begin in (site.python.chat, site.python.complete):
        assert json.loads(begin("Is it big?", **options).result().text).keys() == {"big"}
    assert site.python.chat("Hi", json_schema={"type": "object"}, **GREEDY).result().text[0] == "{"
    with pytest.raises(TokenloomError, match="must be GBNF"):
        site.python.chat("Hi", grammar='start: "yes" | "no"', **GREEDY)
    picked = site.python.chat("Hi", choice=['a "b"', "é\\"], **GREEDY).result()
    assert picked.text in ('a "b"', "é\\")
    with pytest.raises(TokenloomError, match="regex is not supported"):
        site.python.complete("Hi", regex="a+", **GREEDY)


def test_too_long_a_prompt_is_refused_before_the_stream(site, llama):
    with pytest.raises(openai.BadRequestError) as refusal:
        site.openai.completions.create(prompt="a " * 2000, stream=True, **GREEDY)

    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")
    assert f"({CONTEXT} tokens)" in refusal.value.message


def test_leaving_frees_the_slot(site, llama):
    endless = GREEDY | {"max_tokens": CONTEXT, "extra_body": {"ignore_eos": True}}
    with site.openai.completions.create(prompt="Once", stream=True, **endless) as stream:
        next(stream)
        assert busy_slots(llama) == 1

    eventually(lambda: not busy_slots(llama))
    # It logs how far each task got, and left alone this one would have filled its context.
    assert int(llama.server.logged(r"(?s)cancel task.*stop processing: n_tokens = (\d+)")[1]) < 500


def test_the_chat_command_works_and_the_key_is_not_logged(site, llama):
    mesh = ["--registry", site.addresses]

    chat = run("chat", "smol", *mesh, "--temperature", 0, input=QUESTION[0]["content"])

    assert "Paris" in chat.stdout, chat.stderr
    assert KEY not in llama.worker.log


@pytest.mark.slow
@pytest.mark.parametrize("route", ["chat", "complete"])
def test_plain_text_goes_on_at_another_server_after_a_kill(site, llama, ending, route):
    name, port, env = site.new_name(), free_port(), {"TOKENLOOM_UPSTREAM_API_KEY": KEY}
    ending.callback((doomed := site.start([*llama.command, "--port", port])).kill)
    ending.callback((first := site.front(name, f"http://127.0.0.1:{port}", env=env)).kill)
    ending.callback((second := site.front(name, llama.url, env=env)).kill)
    site.await_state(first, "ready")
    site.await_state(second, "ready")
    options = {"temperature": 0, "max_tokens": 80}
    prompt = "List ten fruits." if route == "chat" else COUNTING

    def begin():
        return getattr(site.python, route)(prompt, model=name, ignore_eos=True, **options)

    while (generation := begin()).accepted.worker_address != first.address:
        generation.cancel()
    pieces = [delta.text for delta in islice(generation, 3)]
    (doomed if route == "chat" else first).kill()
    for delta in generation:
        if generation.moves:
            break
        pieces.append(delta.text)
    result, (move,), delivered = generation.result(), generation.moves, "".join(pieces)

    rest = options | {"model": "smol", "max_tokens": 8, "extra_body": {"ignore_eos": True}}
    if route == "chat":
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": delivered}]
        direct = llama.direct.chat.completions.create(messages=turns, **rest)
        continued = direct.choices[0].message.content.removeprefix(delivered)
    else:
        direct = llama.direct.completions.create(prompt=prompt + delivered, **rest)
        continued = direct.choices[0].text
    assert continued and result.text.startswith(delivered + continued)
    assert (result.finish_reason, result.inexact) == ("length", True)
    assert counts(result.usage) == (direct.usage.prompt_tokens - move.position, 80)


def test_a_killed_server_breaks_its_stream_and_is_described_anew(site, llama, tmp_path):
    generation = site.python.complete("Once", model="smol", grammar='root ::= "a"{900}')
    next(generation)
    llama.server.signal(signal.SIGKILL)
    with pytest.raises(TokenloomError, match="closed the connection") as failure:
        generation.result()
    assert failure.value.reason == "stream_broken"
    site.await_state(llama.worker, "unhealthy")

    (template := tmp_path / "tools.jinja").write_text(TEMPLATE)
    llama.start("--embeddings", "--pooling", "mean", "--chat-template-file", template)

    body = {"model": "smol", "input": ["pear", "a ripe plum"]}
    direct, ours = llama.direct.embeddings.create(**body), site.openai.embeddings.create(**body)
    assert ours.usage.prompt_tokens == direct.usage.prompt_tokens
    for mine, theirs in zip(ours.data, direct.data, strict=True):
        assert mine.embedding == pytest.approx(theirs.embedding, abs=0.01)
    (short,) = site.python.embed("pear", model="smol", dimensions=8)
    assert len(short) == 8 and sum(value**2 for value in short) == pytest.approx(1)
    for bad, named in (
        ("hello " * 900, "context_length_exceeded input"),
        ("", "invalid_value input[1]"),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            site.openai.embeddings.create(model="smol", input=["a", bad])
        assert f"{refusal.value.code} {refusal.value.param}" == named

    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"name": name, "parameters": parameters} for name in ("fan", "lamp")]
    asked = {"role": "user", "content": "Lamp on."}
    example = {"role": "assistant", "tool_calls": [{"name": "lamp", "arguments": {"on": True}}]}
    options = GREEDY | {"tools": tools, "tool_choice": {"name": "lamp"}, "max_tokens": 60}
    result = site.python.chat([asked, example, asked], **options).result()
    (call,) = result.tool_calls
    assert (call.name, result.finish_reason) == ("lamp", "tool_calls")
    assert json.loads(call.arguments).keys() == {"on"}
