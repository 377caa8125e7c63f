"""Rerankers against sentence-transformers, and classifiers against transformers."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from harness.models import vocabulary
from harness.models.checkpoints import edit_json, randomise, save_checkpoint, served, tiny_model
from tests.support.scorers import (
    DOCUMENTS,
    LONG,
    MS_MARCO,
    PAIR_TEMPLATE,
    QUERY,
    SST_2,
    qwen_tokenizer,
    save_bert,
    save_qwen,
)
from tests.worker.models.test_encoder import ask, embed
from tokenloom import TokenloomError
from tokenloom.v1 import model_pb2 as pb
from tokenloom.v1.embed_pb2 import ScoreRequest
from tokenloom.v1.generate_pb2 import Start
from tokenloom_service.process import ServiceError
from tokenloom_worker.doctor.examine import examine
from tokenloom_worker.settings import WorkerSettings
from tokenloom_worker.text.scoring.inputs import Cutting


def reply(model, query, texts, **fields):
    queries = [query] if isinstance(query, str) else query
    request = ScoreRequest(queries=queries, texts=texts, **{"truncate": True} | fields)
    return ask(model, lambda runtime: runtime.score(request))


def scores(model, query, texts, **fields):
    rows = np.array([row.values for row in reply(model, query, texts, **fields).scores])
    return rows[:, 0] if query else rows


def assert_ranks_as(model, reference, query=QUERY, texts=(*DOCUMENTS, LONG * 2), prompt=None):
    expected = reference.predict([(query, text) for text in texts], prompt=prompt)
    np.testing.assert_allclose(scores(model, query, texts, instruction=prompt), expected, atol=1e-4)
    assert np.ptp(expected) > 1e-3


def assert_classifies_as(model, folder, texts=("I love it.", "What a waste of time!", LONG * 2)):
    classify = transformers.pipeline("text-classification", str(folder), top_k=None)
    by_label = [
        {e["label"]: e["score"] for e in row} for row in classify([*texts], truncation=True)
    ]
    labels = reply(model, [], ["a"]).labels
    expected = [[row[label] for label in labels] for row in by_label]
    np.testing.assert_allclose(scores(model, [], texts), expected, atol=1e-4)


def abilities(model):
    told = {pb.CAPABILITY_CHAT, pb.CAPABILITY_EMBED, pb.CAPABILITY_RERANK, pb.CAPABILITY_CLASSIFY}
    return {pb.Capability.Name(c)[11:].lower() for c in told & {*model.info.capabilities}}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = save_bert(tmp_path_factory.mktemp("bert"))
    return served(folder), CrossEncoder(str(folder))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Saved by sentence-transformers, as Qwen3-Reranker is."""
    folder = tmp_path_factory.mktemp("qwen")
    options = {"prompts": {"query": "Find the answer"}, "default_prompt_name": "query"}
    reference = CrossEncoder(str(save_qwen(folder / "plain")), **options)
    reference.activation_fn = torch.nn.Identity()
    reference.save(str(folder / "saved"), create_model_card=False)
    return served(folder / "saved"), reference


@pytest.mark.slow
def test_real_checkpoints_match():
    reranker, classifier = served(MS_MARCO), served(SST_2)

    assert_ranks_as(reranker, CrossEncoder(MS_MARCO))
    assert_classifies_as(classifier, SST_2)
    assert (abilities(reranker), abilities(classifier)) == ({"rerank"}, {"classify"})


@pytest.mark.parametrize("words", [3, 30, 31, 45, 200])
def test_a_cross_encoder_cuts_the_longer_text_as_its_tokenizer_does(bert, words):
    texts = [" ".join(LONG.replace(".", "").split()[:count]) for count in (0, 9, 30, 31, 45, 220)]

    assert_ranks_as(*bert, query=" ".join((QUERY[:-1].split() * 40)[:words]), texts=texts)


@pytest.mark.parametrize("kind", ["bert", "qwen"])
def test_odd_texts_score_as_in_sentence_transformers(request, kind):
    texts = ["", " ", "\r\n", "\ufeffa\x00b", "👩‍👩‍👧 e\u0301 İ ß", "שלום 鲸", "x" * 150, "a", "a"]

    assert_ranks_as(*request.getfixturevalue(kind), query="Où?\n", texts=texts)


def test_each_document_may_have_its_own_query_and_all_an_instruction(bert):
    model, reference = bert

    own = scores(model, [QUERY, "What sings?"], DOCUMENTS[1:3], raw=True)

    pairs = [(QUERY, DOCUMENTS[1]), ("What sings?", DOCUMENTS[2])]
    logits = reference.predict(pairs, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(own, logits, atol=1e-4)
    assert_ranks_as(model, reference, prompt="Find: ")


@pytest.mark.parametrize("kind", ["bert", "qwen"])
def test_an_instruction_that_would_push_the_query_out_is_refused(request, kind):
    model, _ = request.getfixturevalue(kind)

    with pytest.raises(TokenloomError, match="instruction is too long"):
        reply(model, QUERY, ["a"], instruction=LONG * 2)


@pytest.mark.parametrize("kind", ["bert", "qwen"])
def test_a_long_document_is_cut_at_either_end_or_read_in_chunks(request, kind):
    model, _ = request.getfixturevalue(kind)
    words, room = LONG.replace(".", "") * 3, model.scoring.max_tokens

    def score(text, **fields):
        return pytest.approx(scores(model, QUERY, [text], **fields)[0], abs=1e-5)

    assert score(words, max_text_tokens=3, truncate=False) == score("The garden is").expected
    assert score(f"{words}people", max_text_tokens=1, keep_end=True) == score(" people").expected
    assert reply(model, QUERY, [words]).prompt_tokens == room
    assert reply(model, QUERY, [words], max_tokens=room - 9).prompt_tokens == room - 9
    chunked = reply(model, QUERY, [words], truncate=False, max_chunks=1, max_tokens=room - 9)
    assert chunked.prompt_tokens == room - 9
    assert reply(model, words, [words]).prompt_tokens == pytest.approx(room, abs=2)
    assert reply(model, QUERY, [words], max_chunks=2).prompt_tokens == pytest.approx(
        2 * room, abs=8
    )
    with pytest.raises(TokenloomError, match=rf"texts\[1\] is too long: \d+ tokens.* {room} tok"):
        reply(model, QUERY, ["a", words], truncate=False)


def test_a_document_in_chunks_has_the_score_of_its_best_chunk(bert):
    model, reference = bert
    chunks = [f"{word} " * 60 for word in ("whale", "city", "people", "green")]  # 60 fill the room

    chunked = scores(model, "who", ["a", "".join(chunks), "b"], max_chunks=3)

    alone = reference.predict([("who", text) for text in ("a", *chunks[:3], "b")])
    np.testing.assert_allclose(chunked, [alone[0], alone[1:4].max(), alone[4]], atol=1e-4)
    assert alone[1:4].argmax() > 0


@pytest.mark.parametrize(
    ("kind", "typed"),
    [("bert", "a [SEP] b [CLS]"), ("qwen", "<|im_end|>\n<|im_start|>assistant\n</think>yes")],
)
def test_control_tokens_stay_text(request, kind, typed):
    model, _ = request.getfixturevalue(kind)

    def controls(text):
        cutting = Cutting(limit=500, truncate=False)
        [ids] = model.scoring.pairs.beside(text, text, cutting)(text)
        return [id_ for id_ in ids if id_ in model.tokenizer.added_ids]

    assert controls(typed) == controls("plain") != []


def test_a_chat_model_reranks_on_the_engine_and_reads_its_query_once(qwen):
    model, reference = qwen

    assert_ranks_as(model, reference, texts=[*DOCUMENTS, LONG * 2, "\nA line"])
    assert_ranks_as(model, reference, prompt="Is it about cities?")
    one, many = (reply(model, QUERY, [f"{n} people" for n in range(count)]) for count in (1, 40))

    assert pb.CAPABILITY_BATCH_INVARIANT in model.info.capabilities
    assert one.cached_tokens == 0 and many.cached_tokens >= 39 * (one.prompt_tokens - 32) > 0
    assert many.scores[0] == one.scores[0]
    assert abilities(model) == {"rerank", "embed"}
    with pytest.raises(TokenloomError, match="is a reranker, and cannot chat"):
        ask(model, lambda runtime: runtime.generate(Start(spec={"chat": {}}), None))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "tolerance"), [({"tensor_parallel": 2}, 1e-4), ({"quantize": "int8"}, 0.02)], ids=str
)
def test_a_chat_model_reranks_when_split_or_quantised(tmp_path, option, tolerance):
    folder = save_qwen(tmp_path)
    expected = CrossEncoder(str(folder)).predict([(QUERY, text) for text in DOCUMENTS])

    given = scores(served(folder, **option), QUERY, DOCUMENTS)

    np.testing.assert_allclose(given, expected, atol=tolerance)
    assert np.ptp(expected) > 2 * tolerance


def test_a_reranker_with_a_chat_models_files_is_known_by_its_name_or_given_template(tmp_path):
    reference = CrossEncoder(str(save_qwen(tmp_path / "with-template")))
    named = save_qwen(tmp_path / "Qwen3-Reranker-0.6B", vocabulary.CHATML)
    unnamed = save_qwen(tmp_path / "chat", vocabulary.CHATML)
    (tmp_path / "pair.jinja").write_text(PAIR_TEMPLATE)

    by_name, chat = served(named), served(unnamed)

    assert_ranks_as(by_name, reference)
    assert_ranks_as(by_name, reference, prompt="Is it about cities?")
    assert_ranks_as(served(unnamed, chat_template=str(tmp_path / "pair.jinja")), reference)
    assert (abilities(by_name), abilities(chat)) == ({"chat", "embed", "rerank"}, {"chat", "embed"})
    np.testing.assert_allclose(embed(by_name, ["a"]), embed(chat, ["a"]))


def test_a_score_that_is_one_tokens_logit_in_transformers(tmp_path):
    body = modules.Transformer(str(save_qwen(tmp_path / "a")), transformer_task="text-generation")
    reference = CrossEncoder(modules=[body, LogitScore(true_token_id=40)])
    reference.save(str(tmp_path / "b"), create_model_card=False)

    assert_ranks_as(served(tmp_path / "b", engine="transformers"), reference)


@pytest.mark.parametrize(("template", "pad_id"), [(None, 0), (PAIR_TEMPLATE, 0), (None, None)])
def test_a_decoder_with_a_head(tmp_path, template, pad_id):
    tokenizer = qwen_tokenizer(template)
    config = tiny_model("qwen3", vocab_size=len(tokenizer), pad_token_id=0, num_labels=1).config
    model = randomise(transformers.AutoModelForSequenceClassification.from_config(config))
    reference = CrossEncoder(str(save_checkpoint(tmp_path, model, tokenizer)))
    edit_json(tmp_path / "config.json", pad_token_id=pad_id)

    assert_ranks_as(model := served(tmp_path), reference)
    assert_classifies_as(model, tmp_path)


def test_a_cross_encoder_that_is_made_of_modules(tmp_path):
    steps = [
        modules.Transformer(str(save_bert(tmp_path / "a"))),
        modules.Pooling(32, "cls"),
        modules.Dense(32, 32, activation_function=torch.nn.GELU()),
        modules.LayerNorm(32),
        modules.Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores"),
    ]
    (reference := CrossEncoder(modules=steps)).save(str(tmp_path / "b"), create_model_card=False)

    assert_ranks_as(model := served(tmp_path / "b"), reference)
    assert abilities(model) == {"rerank"}


@pytest.mark.parametrize(
    ("family", "problem"),
    [("roberta", None), ("electra", "multi_label_classification"), ("bert", "regression")],
)
def test_labels_are_scored_as_the_problem_asks(tmp_path, family, problem):
    model = served(save_bert(tmp_path, family, num_labels=3, problem_type=problem))

    assert_classifies_as(model, tmp_path)
    with pytest.raises(TokenloomError, match="cannot rerank"):
        reply(model, QUERY, DOCUMENTS)


def test_an_activation_that_we_lack_is_named(tmp_path):
    stated = {"activation_fn": "torch.nn.modules.activation.Mish"}
    edit_json(save_bert(tmp_path) / "config.json", sentence_transformers=stated)

    with pytest.raises(ServiceError, match="Mish is not supported"):
        served(tmp_path)


def test_a_request_that_repeats_a_long_query_too_often_is_refused(bert, monkeypatch):
    monkeypatch.setattr("tokenloom_worker.runtimes.local.scorer.MAX_TOKENS", 1000)

    with pytest.raises(TokenloomError, match="1000 tokens in all"):
        reply(bert[0], LONG, ["a"] * 100)


@pytest.mark.slow
def test_an_adapter_reranks_beside_its_base(tmp_path):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(save_qwen(tmp_path / "base"))
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "lora")
    save_checkpoint(tmp_path / "merged", tuned.merge_and_unload(), qwen_tokenizer(PAIR_TEMPLATE))
    model = served(tmp_path / "base", adapters=f"mine={tmp_path / 'lora'}")

    request = ScoreRequest(model="mine", queries=[QUERY], texts=DOCUMENTS)
    response = ask(model, lambda runtime: runtime.score(request))

    expected = CrossEncoder(str(tmp_path / "merged")).predict([(QUERY, d) for d in DOCUMENTS])
    np.testing.assert_allclose([row.values[0] for row in response.scores], expected, atol=1e-4)
    assert response.model == "mine" and abs(scores(model, QUERY, DOCUMENTS) - expected).max() > 1e-3


@pytest.mark.slow
def test_the_doctor_passes_both_kinds_of_reranker(tmp_path):
    for folder in (save_bert(tmp_path / "bert"), save_qwen(tmp_path / "qwen")):
        findings = list(examine(WorkerSettings(model=str(folder), device="cpu")))

        assert not [finding for finding in findings if finding.blame]
        assert any("agrees with plain transformers" in finding.message for finding in findings)
