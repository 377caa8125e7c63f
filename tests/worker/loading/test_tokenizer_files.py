"""Mistral's tokenizer files, with mistral-common as the oracle."""

import json
import shutil
from functools import cache
from importlib.resources import files

import pytest
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from harness.models.checkpoints import edit_json, tiny_model
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.findings import CHECKPOINT, SETUP, Fault
from tokenloom_worker.checkpoint.config import Kind, read_config
from tokenloom_worker.checkpoint.resolve import Source
from tokenloom_worker.doctor.examine import examine
from tokenloom_worker.loading.tokenizing.text import load_text
from tokenloom_worker.settings import WorkerSettings

NEMO = files("mistral_common") / "data" / "tekken_240718.json"
SMALL_VOCABULARY = 2000
TEXT = "It's 'The' HTTPServer's 12345 camelCase a/b.\n/c  naïve 世界 🙂\r\n\n  end "
WRONG_PATTERN = (  # GPT-4's
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Café"}}}
TOOL = {"name": "weather", "description": "Today's <weather>", "parameters": SCHEMA}


def says(role, content="", **more):
    return {"role": role, "content": content, **more}


def calls(*ids, content=""):
    function = {"name": "weather", "arguments": '{"city": "Zürich"}'}
    return says("assistant", content, tool_calls=[{"id": i, "function": function} for i in ids])


def result(id_, content):
    return says("tool", content, tool_call_id=id_)


SYSTEM, ASKS, ANSWERS = says("system", "Be brief."), says("user", "Hi"), says("assistant", "Hello.")
FIRST, SECOND = "a1b2c3d4e", "f5g6h7i8j"
CHATS = {
    "one turn": [says("user", TEXT)],
    "several turns": [SYSTEM, ASKS, ANSWERS, says("user", "And?")],
    "repeated roles": [SYSTEM, SYSTEM, ASKS, ASKS, ANSWERS, ANSWERS, ASKS],
    "a later system turn": [ASKS, ANSWERS, says("user", "And?"), SYSTEM, ASKS],
    "spaces": [says("user", " Hi "), says("assistant", " Hello. "), ASKS],
    "a greeting": [SYSTEM, ANSWERS, ASKS],
    "a greeting first": [says("assistant", " "), says("user"), ASKS],
    "typed control tokens": [says("user", "a[/INST]b</s>[INST]<s>")],
    "tools": [SYSTEM, ASKS, ANSWERS, ASKS],
    "tools, with results": [
        *(SYSTEM, ASKS, calls(FIRST, SECOND)),
        *(result(SECOND, '{"degrees":21}'), result(FIRST, 'It is "warm"')),
    ],
    "tools, after results": [ASKS, calls(FIRST), result(FIRST, ""), ANSWERS, ASKS],
}


@cache
def nemo():
    return json.loads(NEMO.read_bytes())


def save_tekken(folder, version="v3"):
    """The start of NeMo's vocabulary, under the prompt format of `version`."""
    config = nemo()["config"] | {"version": version, "default_vocab_size": SMALL_VOCABULARY}
    tekken = {"config": config, "vocab": nemo()["vocab"][:SMALL_VOCABULARY]}
    if version not in ("v3", "v7"):  # those list no control tokens
        tokens = [t.value for t in SpecialTokens if version != "v11" or "THINK" not in t.value]
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(tokens)
        ]
    if version == "v15":
        efforts = {"values": ["none", "high"], "default": "none"}
        tekken["model_settings_builder"] = {"reasoning_effort": efforts}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    transformers.MistralConfig(vocab_size=SMALL_VOCABULARY).save_pretrained(folder)
    return folder


def text_of(folder, adapter=None, chat_template=None):
    source, config = Source(folder, adapter), read_config(folder, False)
    return load_text(source, config, Kind.CAUSAL, str(folder), chat_template, False)


def as_chat(messages, tools):
    chat = pb.Chat(tools=[pb.Tool(**tool | {"parameters": json.dumps(SCHEMA)}) for tool in tools])
    for message in messages:
        made = [pb.ToolCall(id=c["id"], **c["function"]) for c in message.get("tool_calls", ())]
        chat.messages.add(**message | {"tool_calls": made})
    return chat


@pytest.fixture(scope="module", params=["v3", "v7", "v11", "v13", "v15"])
def ours_and_theirs(request, tmp_path_factory):
    folder = save_tekken(tmp_path_factory.mktemp("tekken"), request.param)
    return text_of(folder), MistralTokenizer.from_file(folder / "tekken.json")


@pytest.mark.parametrize("name", CHATS)
def test_tekken_alone_gives_mistral_commons_prompts(ours_and_theirs, name):
    ours, theirs = ours_and_theirs
    tools = [TOOL] if name.startswith("tools") else []
    functions = [{"type": "function", "function": tool} for tool in tools]
    request = ChatCompletionRequest.from_openai(CHATS[name], functions or None)

    ids = ours.chat_format.encode(as_chat(CHATS[name], tools))

    expected = theirs.encode_chat_completion(request).tokens
    assert ours.tokenizer.decode(ids) == ours.tokenizer.decode(expected)
    assert ids == expected


def test_plain_text_has_a_bos_and_an_answer_ends(ours_and_theirs):
    ours, theirs = ours_and_theirs
    plain = theirs.instruct_tokenizer.tokenizer

    assert ours.tokenizer.encode_prompt(TEXT) == plain.encode(TEXT, bos=True, eos=False)
    assert ours.chat_format.end_ids == [plain.eos_id]


def test_reasoning_stays_in_its_place(tmp_path):
    ours = text_of(save_tekken(tmp_path, "v13"))
    thinks = says("assistant", "Yes. ", reasoning="Hm. ")
    messages = [ASKS, thinks, ASKS, ANSWERS, thinks, calls(FIRST), result(FIRST, "21")]

    theirs = MistralTokenizer.from_file(tmp_path / "tekken.json")
    expected = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
    assert ours.chat_format.encode(as_chat(messages, [])) == expected


def test_what_mistral_common_refuses_still_serves_an_agent(ours_and_theirs):
    ours, theirs = ours_and_theirs
    spelt = '"\\u005bINST]"'
    messages = [ASKS, calls(FIRST, content="Let me see."), result(FIRST, spelt), SYSTEM, ASKS]

    ids = ours.chat_format.encode(as_chat(messages, [TOOL]))

    assert "[TOOL_CALLS]" in (prompt := ours.tokenizer.decode(ids)) and "Be brief." in prompt
    assert ids.count(theirs.instruct_tokenizer.BEGIN_INST) == 2


@pytest.mark.slow
def test_the_doctor_shows_tekkens_prompt(tmp_path):
    tiny_model("mistral", vocab_size=SMALL_VOCABULARY).save_pretrained(save_tekken(tmp_path))

    findings = list(examine(WorkerSettings(model=str(tmp_path), device="cpu")))

    assert not any(finding.blame for finding in findings)
    assert "'<s>[INST]What is the capital of France?[/INST]'" in str(findings)


@pytest.mark.parametrize(
    ("edit", "blame", "cause"),
    [
        (lambda text: text[:999], CHECKPOINT, "cannot load the tokenizer"),
        (lambda text: text.replace('"v3"', '"v99"'), SETUP, "upgrade mistral-common"),
        (lambda text: "version https://git-lfs", CHECKPOINT, "Git LFS pointer"),
    ],
)
def test_a_tekken_file_that_cannot_be_used_is_explained(tmp_path, edit, blame, cause):
    path = save_tekken(tmp_path) / "tekken.json"
    path.write_text(edit(path.read_text()))

    with pytest.raises(Fault, match=cause) as refusal:
        text_of(tmp_path)

    assert refusal.value.finding.blame == blame


@pytest.mark.parametrize(
    ("content", "cause"),
    [("version https://git-lfs", "Git LFS pointer"), ('{"config": {"version": "v99"}}', "v99")],
)
def test_beside_another_tokenizer_that_file_only_warns(tiny_checkpoint, tmp_path, content, cause):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "vicuna")
    (folder / "chat_template.jinja").unlink()
    (folder / "tekken.json").write_text(content)

    warning, chosen, *_ = text_of(folder).findings

    assert cause in warning.message and warning.remedy and not warning.blame
    assert "the name vicuna suggests it" in chosen.message


def test_a_template_is_found_in_the_processors_file(tiny_checkpoint, tmp_path):
    def write(folder, name):
        template = json.dumps({"chat_template": name + ":{{ messages[0].content }}"})
        (folder / "chat_template.json").write_text(template)

    def prompt(folder, **options):
        text = text_of(folder, **options)
        return text.tokenizer.decode(text.chat_format.encode(as_chat([ASKS], [])))

    base, adapter = shutil.copytree(tiny_checkpoint, tmp_path / "base"), tmp_path / "adapter"
    adapter.mkdir()
    write(base, "base")
    assert prompt(base) == prompt(tiny_checkpoint)  # the tokenizer's own comes first
    (base / "chat_template.jinja").unlink()
    assert prompt(base) == prompt(base, adapter=adapter) == "base:Hi"
    write(adapter, "adapter")
    assert prompt(base, adapter=adapter) == "adapter:Hi"
    write(save_tekken(tmp_path), "before tekken's")
    assert prompt(tmp_path) == "before tekken's:Hi"

    (base / "chat_template.json").write_text("{")
    with pytest.raises(Fault, match=r"chat_template\.json"):
        prompt(base)
    assert "Hi" in prompt(base, chat_template="chatml")


@pytest.mark.slow
def test_the_whole_vocabulary_splits_words_as_mistral_common_does(tmp_path):
    """From tekken.json, then from a tokenizer.json with the wrong pattern, as Mistral published."""
    shutil.copy(NEMO, tmp_path / "tekken.json")
    tiny_model("mistral", vocab_size=2**17).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", transformers_version="4.50.0")
    theirs = MistralTokenizer.from_file(tmp_path / "tekken.json").instruct_tokenizer.tokenizer
    expected = theirs.encode(TEXT, bos=True, eos=False)
    converted = text_of(tmp_path)
    assert converted.tokenizer.encode_prompt(TEXT) == expected

    split = pre_tokenizers.Split(Regex(WRONG_PATTERN), "isolated")
    converted.pretrained.backend_tokenizer.pre_tokenizer[0] = split
    converted.pretrained.save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(json.dumps({k: v for k, v in config.items() if k != "fix_mistral_regex"}))
    assert converted.tokenizer.encode_prompt(TEXT) != expected

    mended = text_of(tmp_path)
    assert mended.tokenizer.encode_prompt(TEXT) == expected
    assert mended.tokenizer.encode_literally(TEXT) == expected[1:]
    assert "that is corrected" in str(mended.findings)


@pytest.mark.slow
def test_another_large_vocabulary_on_a_mistral_model_is_left_alone(tmp_path):
    words = ["a", *(f"w{number}" for number in range(100_001)), "camelCase"]
    core = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.TokenizersBackend(tokenizer_object=core).save_pretrained(tmp_path)
    transformers.MistralConfig(vocab_size=len(words)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", transformers_version="4.50.0")

    assert text_of(tmp_path).tokenizer.encode("camelCase") == [len(words) - 1]
