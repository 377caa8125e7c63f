"""Embedding checkpoints against sentence-transformers."""

import asyncio

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from harness.models.checkpoints import edit_json, served
from tokenloom import TokenloomError
from tokenloom.internal.rpc import failures
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.embed_pb2 import EmbedRequest
from tokenloom_service.process import ServiceError
from tokenloom_worker.server import runtime_for
from tokenloom_worker.settings import WorkerSettings

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["a", "a b c", " Whales (鲸) sing.\n", "The garden is large. " * 80]


def ask(model, call):
    async def run():
        runtime = runtime_for(model, WorkerSettings(model="m"))
        try:
            return await call(runtime)
        finally:
            runtime.close(failures.cancelled())

    return asyncio.run(run())


def embed(model, texts=TEXTS, **fields):
    request = EmbedRequest(inputs=[{"text": text} for text in texts], truncate=True, **fields)
    response = ask(model, lambda runtime: runtime.embed(request))
    return np.array([vector.values for vector in response.embeddings])


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    return folder


def test_minilm_matches_and_only_embeds():
    model = served(MINILM)

    cosines = (embed(model) * SentenceTransformer(MINILM).encode(TEXTS)).sum(axis=1)

    assert model.backend.encoder.tuned
    assert cosines.min() > 0.999999
    assert (model.info.context_length, model.info.embedding_dimensions) == (256, 384)
    with pytest.raises(TokenloomError, match="embeddings only"):
        ask(model, lambda runtime: runtime.generate(pb.Start(spec={"prompt": "a"}), None))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_and_module_matches(tiny_bert, tmp_path, include_prompt):
    kinds = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
    steps = [
        modules.Transformer(str(tiny_bert), max_seq_length=40),
        modules.Pooling(16, kinds, include_prompt=include_prompt),
        modules.Dense(96, 12),
        modules.Dense(12, 12, bias=False, activation_function=torch.nn.Identity()),
    ]
    prompt = {"prompts": {"q": "query: "}, "default_prompt_name": "q"}
    reference = SentenceTransformer(modules=steps, truncate_dim=10, **prompt)
    reference.save(str(tmp_path), create_model_card=False)

    np.testing.assert_allclose(embed(served(tmp_path)), reference.encode(TEXTS), atol=1e-4)

    before = served(tmp_path).info.model_fingerprint
    edit_json(tmp_path / "1_Pooling" / "config.json", pooling_mode=kinds[::-1])
    assert served(tmp_path).info.model_fingerprint != before
    edit_json(tmp_path / "1_Pooling" / "config.json", pooling_mode="novel")
    with pytest.raises(ServiceError, match="novel pooling"):
        served(tmp_path)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_request_chooses_among_the_checkpoints_prompts(tiny_bert, tmp_path, include_prompt):
    steps = modules.Transformer(str(tiny_bert)), modules.Pooling(16, include_prompt=include_prompt)
    prompts = {"query": "the query is: ", "passage": "text: ", "topic": "what is it about? "}
    reference = SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="topic")
    reference.save(str(tmp_path), create_model_card=False)
    model = served(tmp_path)

    for fields, expected in [
        ({}, reference.encode(TEXTS)),
        ({"input_type": "query"}, reference.encode_query(TEXTS)),
        ({"input_type": "search_document"}, reference.encode(TEXTS, prompt_name="passage")),
        ({"prompt_name": "document"}, reference.encode(TEXTS, prompt_name="document")),
        ({"prompt_name": "topic", "input_type": "query"}, reference.encode(TEXTS)),
    ]:
        np.testing.assert_allclose(embed(model, **fields), expected, atol=1e-4, err_msg=str(fields))
    with pytest.raises(TokenloomError, match="query, document, passage, topic, not 'title'"):
        embed(model, prompt_name="title")


def test_a_plain_encoder_is_mean_pooled_and_never_made_to_generate(tiny_bert):
    model = served(tiny_bert)
    expected = SentenceTransformer(str(tiny_bert)).encode(TEXTS, normalize_embeddings=True)

    assert model.backend.network is None
    np.testing.assert_allclose(embed(model), expected, atol=1e-4)


def test_an_encoder_cuts_either_end_and_may_leave_the_length_alone(tiny_bert):
    model = served(tiny_bert)

    first, last = (embed(model, ["a b c d"], max_tokens=4, keep_end=end) for end in (False, True))
    raw = embed(model, unnormalized=True)

    np.testing.assert_allclose([*first, *last], embed(model, ["a b", "c d"]), atol=1e-5)
    np.testing.assert_allclose(raw, SentenceTransformer(str(tiny_bert)).encode(TEXTS), atol=1e-4)


def test_a_chat_model_without_a_pad_token_gives_the_unbatched_mean(tiny_checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_checkpoint)
    body = transformers.AutoModel.from_pretrained(tiny_checkpoint).requires_grad_(False)
    means = [body(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS[:3]]

    expected = torch.nn.functional.normalize(torch.stack(means))

    assert tokenizer.pad_token is None
    np.testing.assert_allclose(embed(served(tiny_checkpoint), TEXTS[:3]), expected, atol=1e-5)


def test_options_that_an_encoder_cannot_use_are_named(tiny_bert, tiny_checkpoint, caplog):
    served(tiny_bert)
    served(tiny_checkpoint, kv_cache_gb=0.1, speculate=4)
    assert "no effect" not in caplog.text

    served(tiny_bert, kv_cache_gb=0.1, speculate=4)

    assert "--kv-cache-gb has no effect" in caplog.text
    assert "--speculate has no effect" in caplog.text
