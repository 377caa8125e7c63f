"""Tokenizers that are built from GGUF metadata, against the originals and llama.cpp's."""

import json
import subprocess
from importlib.resources import files

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from huggingface_hub import hf_hub_download

from harness.cluster import SMOLLM
from harness.models.gguf_files import TOKENIZER, write_gguf
from tests.support.programs import require
from tests.support.upstreams.gguf_model import smollm_gguf
from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.gguf.file import GgufFile
from tokenloom_worker.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenloom_worker.checkpoint.gguf.tokenizer import build_tokenizer
from tokenloom_worker.checkpoint.gguf.vocabulary import Vocabulary

TEXT = (
    "Hello, World! I'll say it's 1234567 or 3.14159; THEY'RE camelCaseWords, HTTPServer's.\n\n"
    "def f(x):\n\tif x  >=   10:\r\n        return a/b//c +/\n/ 'ok' \n \n"
    "naïve café, 你好世界 42番, привет мир, 🦙🚀!? $5<=6^2|~ ...   end"
)
MARKS = " नमस्ते दुनिया, สวัสดี"  # llama.cpp approximates the patterns that tell cases apart


def keyed(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def built(metadata):
    return build_tokenizer(Vocabulary(metadata), metadata)[0]


def by_llama_cpp(folder, metadata, text):
    (prompt := folder / "prompt").write_bytes(text.encode())
    options = ["--model", write_gguf(folder / "v.gguf", metadata), "--file", prompt]
    command = [require("llama-tokenize"), *options, "--ids", "--no-escape", "--log-disable"]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


@pytest.fixture(scope="module")
def byte_level():
    """Its merges cross the ends of words, so any other split gives other tokens."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = tokenizers.pre_tokenizers.ByteLevel
    core.pre_tokenizer = to_bytes(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<|s|>"], "initial_alphabet": to_bytes.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, **options)
    text = TEXT + MARKS
    core.train_from_iterator([text[at : at + 4] for at in range(len(text))], trainer)
    model = json.loads(core.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "<think>"]
    types = [TokenType.CONTROL, *[TokenType.NORMAL] * (len(tokens) - 2), TokenType.USER_DEFINED]
    return keyed(
        model="gpt2",
        tokens=tokens,
        token_type=list(map(int, types)),
        merges=[" ".join(pair) for pair in model["merges"]],
        bos_token_id=0,
        eos_token_id=0,
    )


@pytest.mark.parametrize(
    "name", [*{kind: n for n, kind in reversed(PRE_TOKENIZERS.items())}.values(), "default"]
)
def test_each_way_to_split_words_agrees_with_llama_cpp(byte_level, tmp_path, name):
    metadata = byte_level | keyed(pre=name)
    text = f"{TEXT}<|s|> a<think>b" + ("" if name in ("tekken", "gpt-4o") else MARKS)

    tokenizer = built(metadata)

    assert tokenizer.encode(text) == by_llama_cpp(tmp_path, metadata, text)
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@pytest.mark.slow
def test_smollm_agrees_with_its_original():
    original = tokenizers.Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    text = f"<|im_start|>user\n{TEXT}{MARKS}<|im_end|>"

    ours = built(GgufFile(smollm_gguf()).metadata)

    assert ours.encode(text) == original.encode(text).ids
    assert ours.get_vocab() == original.get_vocab()


@pytest.fixture(scope="module")
def mistral():
    """Mistral 7B's SentencePiece model, and the metadata that it is converted to."""
    path = files("mistral_common") / "data" / "mistral_instruct_tokenizer_240323.model.v3"
    original = sentencepiece.SentencePieceProcessor(model_file=str(path))
    ids = range(original.vocab_size())
    tests = {
        TokenType.UNKNOWN: original.is_unknown,
        TokenType.CONTROL: original.is_control,
        TokenType.BYTE: original.is_byte,
        TokenType.NORMAL: lambda id_: True,
    }
    return original, keyed(
        model="llama",
        tokens=[original.id_to_piece(id_) for id_ in ids],
        scores=[original.get_score(id_) for id_ in ids],
        token_type=[next(int(kind) for kind, test in tests.items() if test(id_)) for id_ in ids],
    )


def test_sentencepiece_agrees_with_its_original_and_llama_cpp(mistral, tmp_path):
    (original, metadata), text = mistral, f"  {TEXT}{MARKS}"
    expected = original.encode(text, add_bos=True)

    tokenizer = built(metadata)

    assert tokenizer.encode(text) == expected == by_llama_cpp(tmp_path, metadata, text)
    assert tokenizer.decode(expected[1:]) == text
    # The template writes the space that SentencePiece adds.
    turn = [original.piece_to_id("[INST]"), *original.encode("Hi")]
    assert tokenizer.encode("[INST] Hi", add_special_tokens=False) == turn


def test_sentencepiece_needs_no_scores(mistral):
    original, metadata = mistral

    tokenizer = built(metadata | keyed(scores=[-1000.0] * original.vocab_size()))

    assert tokenizer.encode(TEXT) == original.encode(TEXT, add_bos=True)


def test_phi3s_markers_swallow_the_space_after_them(mistral):
    original, metadata = mistral

    tokenizer = built(metadata | {"general.architecture": "phi3"})

    assert tokenizer.encode("[INST]\nHi")[2:] == original.encode("Hi")


def test_gemma4_adds_a_bos_and_no_space(tmp_path):
    tokens = ["<bos>", "<|channel>", "a", "▁", "▁a", "<0x0A>"]
    metadata = keyed(model="gemma4", tokens=tokens, token_type=[3, 4, 1, 1, 1, 6], merges=["▁ a"])
    metadata |= keyed(bos_token_id=0, add_bos_token=False)
    text = "a a<|channel>a\n"

    tokenizer = built(metadata)

    assert tokenizer.encode(text) == [0, 2, 4, 1, 2, 5] == by_llama_cpp(tmp_path, metadata, text)
    assert tokenizer.added_tokens_decoder[1].special


def test_a_chat_with_tools_gets_the_template_for_them():
    tokenizer = built(TOKENIZER | {"tokenizer.chat_template.tool_use": "tools"})

    assert tokenizer.get_chat_template(tools=[{}]) == "tools" != tokenizer.get_chat_template()


def test_the_converters_padding_is_left_out():
    tokens, types = (TOKENIZER[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    padded = keyed(tokens=[*tokens, "[PAD271]", "[PAD272]"], token_type=[*types, 5, 5])

    assert len(built(TOKENIZER | padded)) == len(tokens)


@pytest.mark.parametrize(
    ("special", "plain", "ends"),
    [
        (["<eos>", "<|user|>", "<|end|>"], ["</s>"], ["<eos>", "<|end|>"]),
        (["<|return|>", "<|end|>", "<|call|>"], [], ["<|return|>", "<|call|>"]),
        (["<eos>"], ["<turn|>"], ["<eos>", "<turn|>"]),
    ],
)
def test_end_tokens_that_the_file_does_not_name_are_known(special, plain, ends):
    tokens, types = [*special, *plain], [3] * len(special) + [1] * len(plain)

    vocabulary = Vocabulary(keyed(model="gpt2", tokens=tokens, token_type=types))

    assert [tokens[id_] for id_ in vocabulary.end_ids()] == ends


def test_ollamas_list_of_end_tokens_is_read():
    metadata = keyed(model="gpt2", tokens=["a", "<|user|>"], eos_token_ids=[1, 9])

    assert Vocabulary(metadata).end_ids() == [1]


def test_a_padding_token_that_is_ordinary_text_stays_so(byte_level):
    plain = built(metadata := byte_level | keyed(pre="qwen2"))
    id_ = plain.get_vocab()["!"]

    padded = built(metadata | keyed(padding_token_id=id_))

    assert padded.encode(TEXT) == plain.encode(TEXT) and id_ not in padded.all_special_ids


def test_a_turn_marker_that_the_file_calls_plain_is_one_token():
    metadata = keyed(model="llama", tokens=["<unk>", "<s>", "</s>", "<start_of_turn>", "a"])

    tokenizer = built(metadata | keyed(add_space_prefix=False))

    assert tokenizer.encode("<start_of_turn>a") == [1, 3, 4]


def test_a_known_vocabulary_needs_no_name_for_its_way_to_split_words():
    tokens = ["<unk>", "<s>", "</s>", "[INST]", "1", "2", "12"]
    metadata = keyed(model="gpt2", pre="default", tokens=tokens, merges=["1 2"], bos_token_id=1)

    tokenizer, findings = build_tokenizer(Vocabulary(metadata), metadata)

    assert tokenizer.encode("12") == [1, 4, 5] and not findings  # Tekken's BOS and single digits


def test_a_doubtful_tokenizer_is_reported_and_an_unknown_one_refused(byte_level):
    doubtful = byte_level | keyed(merges=[*byte_level["tokenizer.ggml.merges"], "no such"])

    guessed, lost = build_tokenizer(Vocabulary(doubtful), doubtful)[1]

    assert "is guessed" in guessed.message and "1 of the tokenizer's merges" in lost.message
    with pytest.raises(Fault, match=r"splits words as 'new'.*--upstream"):
        built(byte_level | keyed(pre="new"))
    with pytest.raises(Fault, match="of the kind 'rwkv'"):
        built(byte_level | keyed(model="rwkv"))
