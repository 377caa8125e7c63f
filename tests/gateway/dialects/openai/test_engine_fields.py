"""The fields that vLLM, SGLang, llama.cpp and Ollama add to OpenAI's."""

import pytest

from harness.cluster import SMOLLM
from harness.models.vocabulary import BOS, EOS, byte_ids
from harness.stub_worker import script
from harness.tools import saying
from tokenloom_gateway.dialects.openai.chats import ChatBody

THOUGHT = saying("<think>\nOne and one.\n</think>\n\nTwo")


def chat(mesh, messages=THOUGHT, stream=False, **fields):
    client = mesh.gateway.openai(strict=not stream)
    return client.chat.completions.create(
        model="stub", messages=messages, stream=stream, seed=1, extra_body=fields
    )


def complete(mesh, prompt, **fields):
    reply = mesh.gateway.post("/v1/completions", {"prompt": prompt, "seed": 1} | fields)
    assert reply.status_code == 200 and "x-tokenloom-ignored" not in reply.headers, reply.text
    return reply.json()["choices"]


def test_reasoning_has_both_its_names_and_may_be_left_out(mesh):
    def reasoning(**fields):
        whole = chat(mesh, **fields).choices[0].message.to_dict()
        deltas = [chunk.choices[0].delta.to_dict() for chunk in chat(mesh, stream=True, **fields)]
        assert whole["content"] == "".join(delta.get("content", "") for delta in deltas) == "Two"
        return {
            text
            for name in ("reasoning", "reasoning_content")
            for text in (whole.get(name, ""), "".join(delta.get(name, "") for delta in deltas))
        }

    assert reasoning() == {"One and one."}
    assert reasoning(include_reasoning=False) == reasoning(reasoning={"exclude": True}) == {""}


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 12},
        {"thinking_budget_tokens": 12},
        {"reasoning_budget_tokens": 12},
        {"thinking": {"type": "enabled", "budget_tokens": 12}},
        {"reasoning": {"max_tokens": 12}},
    ],
    ids=str,
)
def test_every_name_for_a_reasoning_budget(mesh, fields):
    expected = chat(mesh, reasoning_budget=12, max_tokens=30).choices[0].message

    assert chat(mesh, max_tokens=30, **fields).choices[0].message == expected
    assert expected.reasoning.startswith("On") and "one." not in expected.reasoning


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"think": False}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"think": "low", "enable_thinking": True}, {"reasoning_effort": "low"}),
        ({"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
        ({"reasoning_budget": -1}, {}),
        (
            {"think": True, "chat_template_kwargs": {"a": 1}},
            {"chat_template_kwargs": {"enable_thinking": True, "thinking": True, "a": 1}},
        ),
    ],
    ids=str,
)
def test_every_switch_for_reasoning(fields, options):
    body = ChatBody(messages=THOUGHT, **fields)

    assert body.options() == {"continue_final_message": False} | options
    assert not list(body.ignored())


def test_llama_cpps_and_sglangs_names_for_parameters(mesh):
    ours = complete(mesh, "Hi", n=2, max_tokens=40, repetition_penalty=50)

    assert complete(mesh, "Hi", n_cmpl=2, n_predict=40, repeat_penalty=50) == ours
    assert complete(mesh, "Hi", n=2, max_tokens=40) != ours
    assert complete(mesh, script("a" * 40), n_predict=-1)[0]["text"] == "a" * 40
    assert complete(mesh, script("a.b"), stop=".", no_stop_trim=True)[0]["text"] == "a."
    assert complete(mesh, "Hi", ebnf='root ::= "ab"')[0]["text"] == "ab"


def test_token_ids_come_whole_and_streamed(mesh):
    messages, answer = saying("a鲸"), [*byte_ids("a鲸"), EOS]
    prompt = mesh.client.tokenize(messages)

    whole = chat(mesh, messages, return_token_ids=True, n=2)
    chunks = list(chat(mesh, messages, stream=True, return_token_ids=True))
    [completed] = complete(mesh, script("a鲸"), return_token_ids=True)

    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == prompt
    assert [choice.token_ids for choice in whole.choices] == [answer] * 2
    assert [i for c in chunks for i in c.choices[0].to_dict().get("token_ids", [])] == answer
    assert completed["prompt_token_ids"] == mesh.client.tokenize(script("a鲸"))
    assert completed["token_ids"] == answer


def test_every_chunk_may_have_the_usage_so_far(mesh):
    options = {"include_usage": True, "continuous_usage_stats": True}

    chunks = list(chat(mesh, saying("abc", seconds=0.01), stream=True, stream_options=options))

    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-2:]) == (0, [4, 4])
    assert len({chunk.usage.prompt_tokens for chunk in chunks}) == 1


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({"truncate_prompt_tokens": 3}, [BOS, *byte_ids("ef")]),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, [BOS, *byte_ids("ab")]),
        ({"truncate_prompt_tokens": -1}, [BOS, *byte_ids("abcdef")]),
        ({"add_special_tokens": False}, byte_ids("abcdef")),
        ({"add_special_tokens": False, "truncate_prompt_tokens": 3}, byte_ids("def")),
    ],
    ids=str,
)
def test_the_prompts_tokens_and_their_echo(mesh, fields, ids):
    options = {"return_token_ids": True, "echo": True, "logprobs": 0, "max_tokens": 0}

    [choice] = complete(mesh, "abcdef", **options, **fields)

    assert choice["prompt_token_ids"] == ids
    assert byte_ids(choice["text"]) == [id_ for id_ in ids if id_ != BOS]
    assert choice["logprobs"]["text_offset"][-1] == len(choice["text"]) - 1


@pytest.mark.slow
def test_the_echo_of_a_cut_prompt_has_the_offsets_of_its_words(smollm):
    [choice] = (
        smollm.openai(strict=False)
        .completions.create(
            model=SMOLLM,
            prompt="one two three four five six",
            echo=True,
            logprobs=0,
            max_tokens=1,
            extra_body={"truncate_prompt_tokens": 2},
        )
        .choices
    )

    assert choice.text.startswith(" five six") and choice.logprobs.text_offset == [0, 5, 9]


def test_vllms_bodies_work_on_its_own_paths_for_the_tokenizer(mesh):
    def post(path, **body):
        return mesh.gateway.post(path, body).json()

    assert post("/tokenize", prompt="ab")["tokens"] == [BOS, *byte_ids("ab")]
    assert post("/tokenize", prompt="ab", add_special_tokens=False)["tokens"] == byte_ids("ab")
    assert post("/tokenize", messages=THOUGHT)["tokens"] == mesh.client.tokenize(THOUGHT)
    assert post("/detokenize", tokens=byte_ids("ab")) == {"prompt": "ab"}


@pytest.mark.parametrize(
    "turn", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}], ids=min
)
def test_a_past_refusal_is_what_the_assistant_said(mesh, turn):
    def tokens(turn):
        messages = [*THOUGHT, {"role": "assistant", **turn}, *THOUGHT]
        reply = mesh.gateway.post("/v1/tokenize", {"messages": messages})
        return reply.json()["tokens"], reply.headers.get("x-tokenloom-ignored")

    assert tokens(turn) == (tokens({"content": "No."})[0], None)
