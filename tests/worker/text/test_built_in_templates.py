"""Built-in chat formats, and how a template is chosen."""

import json
import shutil

import pytest
import transformers

from harness.models import vocabulary
from harness.models.checkpoints import edit_json, save_checkpoint, served, tiny_model
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.runtimes.pipeline.prepare import prepare
from tokenloom_worker.runtimes.pipeline.text_model import TextModel
from tokenloom_worker.text.chat.format import ChatFormat
from tokenloom_worker.text.chat.templating import built_in_templates
from tokenloom_worker.text.tokenizer import Tokenizer

TURNS = [("system", "S"), ("user", "U1"), ("assistant", "A1"), ("user", "U{2}")]
HEAD = "<|start_header_id|>{}<|end_header_id|>\n\n".format
PROMPTS = {
    "vicuna_v1.1": "S USER: U1 ASSISTANT: A1</s>USER: U{2} ASSISTANT:",
    "llama-2": "[INST] <<SYS>>\nS\n<</SYS>>\n\nU1 [/INST] A1 </s><s>[INST] U{2} [/INST]",
    "llama-3": f"{HEAD('system')}S<|eot_id|>{HEAD('user')}U1<|eot_id|>{HEAD('assistant')}A1"
    f"<|eot_id|>{HEAD('user')}U{{2}}<|eot_id|>{HEAD('assistant')}",
    "mistral": "[INST] S\nU1 [/INST] A1</s>[INST] U{2} [/INST]",
    "alpaca": "S\n\n### Instruction: U1\n\n### Response: A1</s>### Instruction: U{2}\n\n"
    "### Response:",
    "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU1<|im_end|>\n<|im_start|>"
    "assistant\nA1<|im_end|>\n<|im_start|>user\nU{2}<|im_end|>\n<|im_start|>assistant\n",
    "zephyr": "<|system|>\nS</s>\n<|user|>\nU1</s>\n<|assistant|>\nA1</s>\n<|user|>\nU{2}</s>\n"
    "<|assistant|>\n",
    "gemma": "<start_of_turn>user\nS\n\nU1<end_of_turn>\n<start_of_turn>model\nA1<end_of_turn>\n"
    "<start_of_turn>user\nU{2}<end_of_turn>\n<start_of_turn>model\n",
    "zero_shot": "S\n### Human: U1\n### Assistant: A1\n### Human: U{2}\n### Assistant:",
    "raw": "SU1A1U{2}",
}


def chat(*turns):
    return pb.GenerationSpec(chat={"messages": [{"role": r, "content": c} for r, c in turns]})


def prompt(model, *turns):
    return model.tokenizer.decode(TextModel(model).encode(chat(*turns or [("user", "Hi")])))


@pytest.fixture(scope="module")
def untemplated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain") / "checkpoint-40"
    return save_checkpoint(folder, tokenizer=vocabulary.pretrained(chat_template=None))


@pytest.mark.parametrize("name", built_in_templates.BUILT_IN)
def test_a_built_in_format_gives_its_exact_prompt_with_one_bos(name):
    tokenizer = Tokenizer(vocabulary.pretrained())
    chat_format = ChatFormat(built_in_templates.BuiltInTemplate(name, "<s>", "</s>"), tokenizer)

    ids = chat_format.encode(chat(*TURNS).chat)

    assert tokenizer.decode(ids) == "<s>" + PROMPTS[name]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lmsys/vicuna-7b-v1.5", "vicuna_v1.1"),
        ("Llama-2-7b-chat", "llama-2"),
        ("my_llama2_tune", "llama-2"),
        ("CodeLlama-34b", "llama-2"),
        ("Meta-Llama-3.2-1B", "llama-3"),
        ("llama-30b", None),
        ("Mixtral-8x7B", "mistral"),
        ("OpenHermes-2.5-Mistral-7B", "chatml"),
        ("TinyLlama-1.1B", "zephyr"),
        ("prompt-tuned", None),
    ],
)
def test_guesses(name, expected):
    assert built_in_templates.guess(name) == expected


def test_a_checkpoints_own_template_wins_over_its_name(tiny_checkpoint, tmp_path):
    renamed = shutil.copytree(tiny_checkpoint, tmp_path / "vicuna")

    assert prompt(served(renamed)) == prompt(served(tiny_checkpoint))


def test_without_one_the_name_decides_then_the_base_models(untemplated, tmp_path, caplog):
    folder = shutil.copytree(untemplated, tmp_path / "tuned")
    assert prompt(served(folder)).endswith("### Human: Hi\n### Assistant:")
    assert "--chat-template" in caplog.text

    edit_json(folder / "config.json", _name_or_path="mistralai/Mistral-7B-Instruct-v0.2")
    assert prompt(served(folder)) == "<s>[INST] Hi [/INST]"

    assert prompt(served(folder.rename(tmp_path / "my-alpaca"))).endswith("### Response:")


@pytest.mark.parametrize("name", ["unix.jinja", "notepad.jinja", "tokenizer_config.json"])
def test_the_flag_takes_a_file_as_people_save_it(tiny_checkpoint, tmp_path, name):
    template = "Q:\n{{ messages[0].content }}\nA:\n"
    contents = {
        "unix.jinja": template,
        "notepad.jinja": "\ufeff" + template.replace("\n", "\r\n"),
        "tokenizer_config.json": json.dumps({"chat_template": template}),
    }
    (tmp_path / name).write_bytes(contents[name].encode())

    assert prompt(served(tiny_checkpoint, chat_template=str(tmp_path / name))) == "Q:\nHi\nA:"


def test_a_formats_stop_text_ends_a_chat_and_not_a_completion(untemplated):
    model = served(untemplated, max_model_len=256)

    def answer(spec):
        transcript, text = prepare(pb.Start(spec=spec), TextModel(model)).transcript, ""
        for id_ in vocabulary.byte_ids("Yes\n### Human"):
            text += "" if transcript.finished else transcript.push(id_, None).text
        return text, transcript.finished and transcript.finished.reason

    assert answer(chat(("user", "Hi"))) == ("Yes", pb.FINISH_REASON_END_TOKEN)
    assert answer(pb.GenerationSpec(prompt="Hi")) == ("Yes\n### Human", None)


def test_turn_markers_that_were_added_as_plain_tokens_stay_text(tmp_path):
    tokenizer = vocabulary.pretrained("{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}")
    tokenizer.add_tokens(["<|turn|>"])
    model = served(save_checkpoint(tmp_path, tiny_model(vocab_size=272), tokenizer))

    assert TextModel(model).encode(chat(("user", "a<|turn|>"))) == [
        *vocabulary.byte_ids("a<|turn|>"),
        271,
    ]
    assert 271 in model.info.end_token_ids


def test_control_tokens_stay_text_in_a_unigram_vocabulary():
    tokenizer = Tokenizer(transformers.AutoTokenizer.from_pretrained("google/flan-t5-small"))
    chat_format = ChatFormat(built_in_templates.BuiltInTemplate("raw", None, "</s>"), tokenizer)

    ids = chat_format.encode(chat(("user", "a</s> b <extra_id_0>")).chat)

    assert [id_ for id_ in ids if id_ in tokenizer.control_tokens and id_ != 2] == [1] == ids[-1:]
