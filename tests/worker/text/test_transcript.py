import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from harness.cluster import SMOLLM
from harness.models import vocabulary
from harness.models.vocabulary import EOS, ID, byte_ids
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import Model
from tokenloom_worker.engine.ending import ending_at
from tokenloom_worker.runtimes.pipeline.prepare import to_sampling_params
from tokenloom_worker.text.decode.stops import StopFinder
from tokenloom_worker.text.decode.transcript import Transcript
from tokenloom_worker.text.tokenizer import Tokenizer

PIECES = Tokenizer(vocabulary.pretrained())


def transcribe(tokens, prompt=(), tokenizer=PIECES, **parameters):
    ids = [ID.get(token, token) for token in tokens]
    parameters = pb.Parameters(**({"max_tokens": len(ids)} | parameters))
    transcript = Transcript(tokenizer, parameters, prompt)
    params = to_sampling_params(parameters, Model(end_token_ids=[EOS]), 0)
    texts = [
        transcript.push(id_, ending_at(id_, count, params)).text
        for count, id_ in enumerate(ids, 1)
        if not transcript.finished
    ]
    return texts, pb.FinishReason.Name(transcript.finished.reason).removeprefix("FINISH_REASON_")


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(transformers.AutoTokenizer.from_pretrained(SMOLLM))


def test_a_character_is_held_until_it_is_whole():
    assert transcribe(byte_ids("鲸🦊"))[0] == ["", "", "鲸", "", "", "", "🦊"]


def test_a_character_cut_by_the_limit_spoils_only_itself():
    assert "".join(transcribe(byte_ids("鲸🦊")[:-2])[0]) == "鲸\ufffd\ufffd"


def test_text_recovers_after_invalid_bytes():
    texts, _ = transcribe([ID["<0xFF>"], "go", *byte_ids("鲸")])

    assert "".join(texts) == "\ufffdgo鲸"


def test_endless_invalid_bytes_are_released_as_they_come():
    texts, _ = transcribe([ID["<0xFF>"]] * 200)

    assert "".join(texts) == "\ufffd" * 200
    assert "".join(texts[:100])


@given(text=st.text(st.sampled_from("ab \n鲸🦊é\ufffd\u2028日本語"), min_size=1))
def test_deltas_add_up_to_the_text(byte_level, text):
    for tokenizer in (byte_level, PIECES):
        prompt, ids = tokenizer.encode("red鲸鲸鲸"), tokenizer.encode(text)
        assert "".join(transcribe(ids, prompt, tokenizer, ignore_eos=True)[0]) == text


def test_a_completion_keeps_its_first_space_and_a_chat_answer_drops_it():
    assert transcribe(["▁green", "▁blue"], prompt=byte_ids("red"))[0] == [" green", " blue"]
    assert transcribe(["▁green"], prompt=byte_ids("red\ufffd"))[0] == [" green"]
    assert transcribe(["▁green", "▁blue"])[0] == ["green", " blue"]
    assert transcribe(["▁red", EOS, "▁blue"], ignore_eos=True)[0] == ["red", "", " blue"]


@pytest.mark.parametrize(
    ("tokens", "parameters", "texts", "reason"),
    [
        (["go", "▁HA", "LT", "go"], {}, ["go", " ", ""], "STOP_STRING"),
        (["go", "▁HA", EOS], {}, ["go", " ", "HA"], "END_TOKEN"),
        (["go", "▁HA"], {}, ["go", " HA"], "LENGTH"),
        (["go", "▁HA", "go"], {}, ["go", " ", "HAgo"], "LENGTH"),
        (["HA", "<s>", "<unk>", "go"], {}, ["", "", "HA"], "STOP_STRING"),
        (["go!HALTx"], {}, ["go!"], "STOP_STRING"),
        (["go!HALTx"], {"include_stop_text": True}, ["go!HALT"], "STOP_STRING"),
        (["HA", "LT", "HA", "LT"], {"min_tokens": 3}, ["", "HALT", "", ""], "STOP_STRING"),
        (["HA", "go", "go"], {"stop_token_ids": [ID["go"]]}, ["", "HA"], "STOP_TOKEN"),
        (["go"], {"stop_token_ids": [ID["go"]], "include_stop_text": True}, ["go"], "STOP_TOKEN"),
    ],
)
def test_stops(tokens, parameters, texts, reason):
    assert transcribe(tokens, stop=["HALT", "<unk>"], **parameters) == (texts, reason)


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5)))
def test_a_stop_is_found_in_the_same_place_however_the_text_is_cut(pieces, stops):
    def feed(pieces):
        finder, released = StopFinder(), ""
        for piece in pieces:
            text, stop = finder.push(piece, stops, may_stop=True)
            released += text
            if stop:
                return released, stop
        return released + finder.flush(), None

    released, stop = feed(pieces)

    assert (released, stop) == feed(["".join(pieces)])
    assert "".join(pieces).startswith(released + (stop or ""))
    assert not any(stop in released for stop in stops)
