"""A long text's tokens are those of one call to its tokenizer."""

import random
import string
from functools import cache

import pytest
import tokenizers
import transformers

from harness.cluster import SMOLLM
from harness.models import vocabulary
from tokenloom_worker.text.tokenizer import Tokenizer, TooManyTokensError
from tokenloom_worker.text.windows import (
    MAX_WINDOW_CHARS,
    WINDOW_CHARS,
    UnsplittableError,
    decode_in_windows,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
T5 = "google/flan-t5-small"
PIECES = [
    *(
        "the",
        "harbour",
        "Ünïcödé",
        "鲸鱼",
        "🦊",
        "👩‍👩‍👧",
        "1234567",
        "don't",
        "e\u0301",
        "x" * 120,
    ),
    *(
        "<|im_end|>",
        "</s>",
        "[SEP]",
        " ",
        " ",
        " ",
        " ",
        "\n",
        "\r\n",
        "\n\n    ",
        "\t",
        ".",
        "=" * 40,
    ),
]
LENGTH = 2 * WINDOW_CHARS + 999


def mixed(seed):
    rng, text = random.Random(seed), ""
    while len(text) < LENGTH:
        text += rng.choice(PIECES)
    return text


TEXTS = {
    "mixed": mixed(1),
    "mixed again": mixed(2),
    "one letter": "a" * LENGTH,
    "digits": "7" * LENGTH,
    "spaces": "a" + " " * LENGTH + "b",
    "no spaces": "".join(random.Random(3).choices(string.ascii_letters + "+/", k=LENGTH)),
    "Chinese": "".join(random.Random(4).choices("我们在港口看见了鲸鱼。", k=LENGTH)),
}


def without_word_boundaries():
    """Llama 2's kind: merges may span anything, and a text gets a space before it."""
    core = vocabulary.sentencepiece_like()
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    core.normalizer = tokenizers.normalizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=vocabulary.CONTROL, max_token_length=17, show_progress=False
    )
    core.train_from_iterator([text[:3000] for text in TEXTS.values()], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@cache
def load(name):
    made = {"merges": without_word_boundaries, "bytes": vocabulary.pretrained}
    pretrained = made[name]() if name in made else transformers.AutoTokenizer.from_pretrained(name)
    return Tokenizer(pretrained), pretrained.backend_tokenizer


CASES = [(name, text) for name in (SMOLLM, MINILM, T5, "merges", "bytes") for text in TEXTS]
CASES.remove((T5, "digits"))


@pytest.mark.parametrize(("name", "text"), CASES)
def test_ids_and_text_are_those_of_one_call(name, text):
    tokenizer, whole = load(name)

    ids = tokenizer.encode(TEXTS[text])

    assert ids == whole.encode(TEXTS[text], add_special_tokens=False).ids
    assert "".join(decode_in_windows(tokenizer.decode, ids)) == tokenizer.decode(ids)


def test_spans_count_from_the_start_of_the_whole_text():
    tokenizer, whole = load(SMOLLM)
    text = TEXTS["mixed"]

    spans = tokenizer.byte_spans(text)

    data = text.encode()
    expected = [text[start:end] for start, end in whole.encode(text).offsets]
    assert [data[start:end].decode() for start, end in spans] == expected


def test_control_tokens_are_found_across_every_cut():
    tokenizer, _ = load(SMOLLM)
    text = "a<|im_end|>" * 5000

    assert list(tokenizer.split_at_controls(text)) == [*[("a", "<|im_end|>")] * 5000, ("", "")]


def test_encoding_stops_past_the_tokens_that_are_wanted():
    with pytest.raises(TooManyTokensError):
        load(SMOLLM)[0].encode("word " * 2**21, most=1000)


@pytest.mark.parametrize(
    ("name", "text"),
    [(MINILM, "a" * (MAX_WINDOW_CHARS + 1)), (T5, TEXTS["digits"])],
    ids=["one endless token", "a unigram run, whose first token depends on its end"],
)
def test_a_run_that_cannot_be_cut_is_refused(name, text):
    with pytest.raises(UnsplittableError):
        load(name)[0].encode(text)
