"""The routes for reranking and classification. tests/worker/models checks the scores themselves."""

import asyncio
import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor

import cohere
import httpx
import pytest

import tokenloom
from harness.cluster import Cluster, eventually
from tests.support.serving import Serve
from tokenloom_gateway.ignored import IGNORED_HEADER

QUERY, TEXTS = "fruit", ["a pear", "a ripe plum", "", "figs\r\n"]
LONG = "x" * 500
RANK = {"query": QUERY, "documents": TEXTS}


@pytest.fixture(scope="module")
def site():
    """A chat model, which is the default, beside a model that scores."""
    with Cluster() as cluster:
        cluster.worker("--model", "chat")
        cluster.worker("--model", "judge", "--scores", "--max-model-len", 256)
        cluster.door, cluster.python = cluster.gateway("--default-model", "chat"), cluster.client()
        eventually(lambda: len(cluster.door.workers()) == len(cluster.python.models()) == 2)
        cluster.ranking = cluster.python.rerank(QUERY, TEXTS, model="judge")
        yield cluster


def cohere_at(url, kind=cohere.Client):
    return kind("key", base_url=url, httpx_client=httpx.Client(trust_env=False, timeout=200))


def pairs(results):
    return [(result.index, result.relevance_score) for result in results]


def score_of(site, text, **options):
    return site.python.rerank(QUERY, [text], model="judge", **options)[0][1]


def test_every_python_client_gives_the_best_first(site):
    async def ask():
        async with tokenloom.AsyncClient(site.door.grpc_address) as client:
            options = {"model": "judge"}
            return await client.rerank(QUERY, TEXTS, **options), await client.classify(
                "a", **options
            )

    ranking, labelled = asyncio.run(ask())

    scores = [score for _, score in ranking]
    assert ranking == site.ranking and scores == sorted(set(scores), reverse=True)
    assert ranking == [(index, score_of(site, TEXTS[index])) for index, _ in ranking]
    assert labelled == site.python.classify(["a"], model="judge") and [*labelled[0]] == ["YES"]
    assert score_of(site, "a", instruction="Be strict") != score_of(site, "a")


def test_coheres_first_version(site):
    client = cohere_at(site.door.url)
    objects = [{"text": text, "title": "T", "id": "7"} for text in TEXTS]

    plain = client.rerank(query=QUERY, documents=TEXTS, top_n=2)
    echoed = client.rerank(model="judge", query=QUERY, documents=objects, return_documents=True)
    by_fields = client.rerank(query=QUERY, documents=objects[:1], rank_fields=["title", "text"])
    chunked = client.rerank(query=QUERY, documents=[LONG], max_chunks_per_doc=2)

    assert pairs(plain.results) == site.ranking[:2]
    assert (plain.meta.billed_units.search_units, plain.meta.api_version.version) == (1, "1")
    assert pairs(echoed.results) == site.ranking
    assert all(result.document.dict() == objects[result.index] for result in echoed.results)
    assert by_fields.results[0].relevance_score == score_of(site, "title: T\ntext: a pear")
    assert chunked.meta.tokens.input_tokens == 2 * 256


def test_coheres_second_version(site):
    client, asked = cohere_at(site.door.url, cohere.ClientV2), {"model": "judge", "query": QUERY}

    whole = client.rerank(**asked, documents=TEXTS, top_n=99)
    long = client.rerank(**asked, documents=[LONG])
    cut = client.rerank(**asked, documents=[LONG], max_tokens_per_doc=3)

    assert pairs(whole.results) == site.ranking and long.meta.tokens.input_tokens == 256
    assert cut.results[0].relevance_score == score_of(site, "xxx")
    with pytest.raises(cohere.BadRequestError) as refusal:
        client.rerank(**asked | {"model": "chat"}, documents=TEXTS)
    assert refusal.value.body["message"].startswith("model chat cannot rerank")


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/models/judge/v1/rerank"])
def test_jinas_shape_has_the_documents(site, path):
    reply = site.door.post(path, RANK | {"priority": 1})
    without = site.door.post(path, RANK | {"return_documents": False, "top_n": 1}).json()

    assert reply.json()["results"] == [
        {"index": index, "relevance_score": score, "document": {"text": TEXTS[index]}}
        for index, score in site.ranking
    ]
    assert reply.json()["model"] == "judge" and reply.json()["usage"]["total_tokens"] > 4 * 20
    assert reply.headers[IGNORED_HEADER] == "priority"
    assert [[*result] for result in without["results"]] == [["index", "relevance_score"]]


def test_teis_shape(site):
    def post(texts=TEXTS, **fields):
        return site.door.post("/rerank", {"query": QUERY, "texts": texts, **fields})

    ends = [
        post([text], truncate=True, truncation_direction="Left").json()
        for text in (f"a{LONG}z", f"b{LONG}z", f"a{LONG}y")
    ]

    assert post().json() == [{"index": index, "score": score} for index, score in site.ranking]
    assert post(["a"], return_text=True).json()[0]["text"] == "a"
    assert abs(post(["a"], raw_scores=True).json()[0]["score"]) > abs(score_of(site, "a"))
    assert ends[0] == ends[1] != ends[2]
    assert (refused := post(["a", LONG])).status_code == 422
    assert refused.json()["error"].startswith("Input validation error: texts[1] is too long")


@pytest.mark.parametrize("path", ["/v2/rerank", "/rerank"])
def test_scores_that_are_not_raw_are_sigmoids_whatever_the_models_activation(site, path):
    def scores(**fields):
        body = {"query": QUERY, "texts" if path == "/rerank" else "documents": TEXTS, **fields}
        reply = site.door.post(path, body).json()
        if path == "/rerank":
            return [rank["score"] for rank in reply]
        return [result["relevance_score"] for result in reply["results"]]

    logits = scores(raw_scores=True)

    assert scores(raw_scores=False) == pytest.approx([1 / (1 + math.exp(-x)) for x in logits])
    assert scores() == pytest.approx([*map(math.tanh, logits)], abs=1e-6)  # the stub's activation
    assert scores(raw_scores=False, use_activation=False) == logits


def test_equal_documents_keep_their_order_and_top_n_of_0_gives_all(site):
    body = {"query": QUERY, "documents": ["a"] * 5, "top_n": 0}

    results = site.door.post("/v2/rerank", body).json()["results"]

    assert [result["index"] for result in results] == [*range(5)]


def test_vllms_routes(site):
    by_index = [score for _, score in sorted(site.ranking)]

    def scores(path, **body):
        return [entry["score"] for entry in site.door.post(path, body).json()["data"]]

    labelled = site.door.post("/classify", {"input": ["a", "b"]}).json()

    assert scores("/v1/score", text_1=QUERY, text_2=TEXTS) == by_index
    assert scores("/score", queries=[QUERY] * 4, documents=TEXTS) == by_index
    assert scores("/score", data_1=QUERY, items=LONG, truncate_prompt_tokens=-1) == [
        score_of(site, LONG)
    ]
    probability = site.python.classify("b", model="judge")[0]["YES"]
    expected = {"index": 1, "label": "YES", "probs": [probability], "num_classes": 1}
    assert (labelled["data"][1], labelled["labels"]) == (expected, ["YES"])


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/rerank", RANK | {"documents": []}, "documents must have 1 to 2048 entries, not 0"),
        ("/v1/rerank", RANK | {"documents": [""] * 2049}, "documents may have 2048 entries"),
        ("/v1/rerank", RANK | {"documents": [1]}, "documents must be a list of strings or"),
        ("/v1/rerank", RANK | {"documents": ["", {"image": "a"}]}, 'documents[1] needs a "text"'),
        ("/v1/rerank", RANK | {"query": ""}, "query must not be empty"),
        ("/v1/rerank", RANK | {"top_n": -1}, "top_n must be greater than or equal to 0"),
        ("/v1/rerank", RANK | {"query": LONG, "truncate": False}, "query is too long"),
        ("/v1/rerank", RANK | {"max_chunks_per_doc": 1001}, "max_chunks_per_doc may be 1000"),
        ("/v1/rerank", RANK | {"max_tokens_per_query": 5}, "max_tokens_per_query is not supp"),
        ("/v1/rerank", RANK | {"instruction": "x" * 300}, "instruction is too long"),
        ("/v1/rerank", RANK | {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens leaves no"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": TEXTS}, "text_1 must have 1 entry or one"),
        ("/v1/score", {"text_1": "a", "text_2": ["", LONG]}, "text_2[1] is too long: 5"),
        ("/v1/score", {"queries": [], "documents": TEXTS}, "queries must not be empty"),
        ("/classify", {"input": "a", "model": "chat"}, "model chat cannot classify"),
        ("/v1/embeddings", {"input": "a", "input_type": "image"}, 'input_type must be "query"'),
        ("/v1/embeddings", {"input": "a", "prompt_name": "s2p"}, "prompt_name must be one of"),
    ],
)
def test_a_refusal_names_the_callers_field(site, path, body, message):
    reply = site.door.post(path, body)

    assert reply.status_code == 400 and reply.json()["error"]["message"].startswith(message)


def test_a_caller_that_leaves_frees_the_engine(site):
    with site.brake():
        assert site.door.post("/v1/rerank", RANK | {"timeout": 0.1}).status_code == 504
    eventually(lambda: not any(w.load.running + w.load.waiting for w in site.python.workers()))


@pytest.mark.slow
def test_a_replica_answers_when_the_worker_dies(cluster):
    workers = {worker.address: worker for worker in cluster.workers(2, "--scores")}
    gateway, client = cluster.gateway(), cluster.client()
    eventually(lambda: len(gateway.workers()) == 2)
    expected = gateway.post("/v1/rerank", RANK).json()["results"]
    eventually(lambda: not any(w.load.waiting + w.load.running for w in client.workers()))

    with ThreadPoolExecutor() as pool:
        with cluster.brake(seconds=1):
            reply = pool.submit(gateway.post, "/v1/rerank", RANK)
            [busy] = eventually(lambda: [w for w in client.workers() if w.load.waiting])
            workers[busy.address].kill()

        assert reply.result().json()["results"] == expected


@pytest.mark.slow
def test_serve_wakes_a_real_reranker_and_a_real_classifier(cluster, tmp_path):
    from sentence_transformers import CrossEncoder

    from tests.support.scorers import DOCUMENTS, MS_MARCO, QUERY, SST_2

    serve = Serve.start(
        cluster, tmp_path, [{"model": MS_MARCO, "idle_timeout": "1h"}, {"model": SST_2}]
    )
    client = cohere_at(serve.url, cohere.ClientV2)

    results = client.rerank(model=MS_MARCO, query=QUERY, documents=DOCUMENTS).results
    labelled = serve.post("/classify", {"input": ["I love it.", "What a waste!"]}).json()

    expected = CrossEncoder(MS_MARCO).rank(QUERY, DOCUMENTS)
    assert pairs(results) == [
        (e["corpus_id"], pytest.approx(e["score"], abs=1e-4)) for e in expected
    ]
    assert [entry["label"] for entry in labelled["data"]] == ["POSITIVE", "NEGATIVE"]
    assert serve.get(f"/v1/models/{MS_MARCO}").json()["capabilities"] == ["rerank"]
    assert "gives scores only" in serve.chat(SST_2).text
    printed = subprocess.check_output(serve.logged(r"curl .*")[0], shell=True)
    assert json.loads(printed)["data"][0]["label"] == "POSITIVE"  # of the model that is loaded
