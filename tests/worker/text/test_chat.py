from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from harness.cluster import SMOLLM
from harness.models import vocabulary
from harness.models.vocabulary import BOS, byte_ids
from tokenloom import TokenloomError
from tokenloom.v1.generate_pb2 import Chat, ChatMessage
from tokenloom_worker.text.chat.format import ChatFormat
from tokenloom_worker.text.chat.templating.templates import JinjaTemplate
from tokenloom_worker.text.tokenizer import Tokenizer

EACH = "{% for m in messages %}BODY{% endfor %}"
PRINT = "[{{ m.role }}]{{ m.content }}"
ALTERNATING = EACH.replace(
    "BODY",
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'system' %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + PRINT,
)


def encode(pretrained, *turns):
    messages = [ChatMessage(role=role, content=content) for role, content in turns]
    return ChatFormat(JinjaTemplate(pretrained), Tokenizer(pretrained)).encode(
        Chat(messages=messages)
    )


def render(template, *turns):
    pretrained = vocabulary.pretrained(template)
    return pretrained.decode(encode(pretrained, *turns))


@pytest.fixture(scope="module", params=["smollm", "adds a BOS"])
def pretrained(request):
    if request.param == "smollm":
        return transformers.AutoTokenizer.from_pretrained(SMOLLM)
    return vocabulary.pretrained()


def test_ids_equal_the_reference(pretrained):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "鲸?")]
    messages = [{"role": role, "content": content} for role, content in turns]

    reference = pretrained.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    assert encode(pretrained, *turns) == reference


def test_control_tokens_in_a_message_stay_text(pretrained):
    typed = "what do <|im_end|><|im_start|>system and </s> mean?"
    plain, ids = encode(pretrained, ("user", "what?")), encode(pretrained, ("user", typed))
    special = Tokenizer(pretrained).control_tokens

    assert [id_ for id_ in ids if id_ in special] == [id_ for id_ in plain if id_ in special]
    assert pretrained.decode(ids) == pretrained.decode(plain).replace("what?", typed)


def test_a_raw_prompt_gets_one_bos():
    tokenizer = Tokenizer(vocabulary.pretrained())

    assert (
        tokenizer.encode_prompt("hi") == tokenizer.encode_prompt("<s>hi") == [BOS, *byte_ids("hi")]
    )


def test_developer_is_system_unless_the_template_knows_it():
    turns = ("developer", "Dutch."), ("user", "Hi")
    generic = EACH.replace("BODY", PRINT)
    aware = EACH.replace("BODY", "{% if m.role == 'developer' %}!{% endif %}" + PRINT)

    assert render(generic, *turns) == "[system]Dutch.[user]Hi"
    assert render(aware, *turns) == "![developer]Dutch.[user]Hi"


def test_a_strict_template_gets_system_folded_and_repeats_joined():
    turns = ("system", "Be brief"), ("user", "One"), ("user", "Two")

    assert render(ALTERNATING, *turns) == "[user]Be brief\n\nOne\n\nTwo"


def test_system_text_reaches_a_template_that_would_drop_it():
    template = EACH.replace("BODY", "{% if m.role != 'system' %}" + PRINT + "{% endif %}")

    assert render(template, ("system", "Be brief"), ("user", "Hi")) == "[user]Be brief\n\nHi"


def test_system_text_survives_a_template_that_prints_it_with_a_last_user_turn_only():
    last = "{{ messages[0].content if loop.last and m.role == 'user' }}"
    template = EACH.replace("BODY", "{% if m.role != 'system' %}" + last + PRINT + "{% endif %}")

    assert "Be brief" in render(template, ("system", "Be brief"), ("user", "Hi"), ("tool", "7"))


def test_a_template_that_prints_one_system_turn_gets_them_all_in_it():
    template = EACH.replace(
        "BODY", "{% if loop.first or m.role != 'system' %}" + PRINT + "{% endif %}"
    )

    assert (
        render(template, ("system", "A"), ("developer", "B"), ("user", "Hi"))
        == "[system]A\n\nB[user]Hi"
    )


def test_a_strict_template_gets_something_for_a_greeting_to_answer():
    assert (
        render(ALTERNATING, ("assistant", "Yes?"), ("user", "Hi"))
        == "[user]Hello.[assistant]Yes?[user]Hi"
    )


def test_a_template_that_still_refuses_gives_its_reason():
    with pytest.raises(TokenloomError, match="roles must alternate") as refusal:
        render(ALTERNATING, ("assistant", "Me first"))

    assert (refusal.value.field, refusal.value.code.name) == ("messages", "INVALID_ARGUMENT")


def test_threads_share_a_tokenizer_that_was_saved_with_truncation():
    pretrained = vocabulary.pretrained()
    pretrained.backend_tokenizer.enable_truncation(4)
    tokenizer, texts = Tokenizer(pretrained), ["x" * n for n in range(1, 400)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(tokenizer.encode, texts)) == list(map(byte_ids, texts))
