"""`models`, and the prefix cache that each name has to itself."""

import pytest

from harness.loads.streams import spec
from tests.keys.teams import KeyedStream, bearer, complete
from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/v1/embeddings": {"input": "Hi"},
    "/v1/tokenize": {"prompt": "Hi"},
    "/v1/detokenize": {"tokens": [9]},
    "/chat_tokenize": CHAT,
}


@pytest.mark.parametrize("path", BODIES)
def test_another_model_is_refused_as_if_it_did_not_exist(site, path):
    def ask(model):
        return site.door.post(path, BODIES[path] | {"model": model}, headers=bearer("small"))

    for model in ("org/small", "small", "small-alias", "either"):
        assert ask(model).status_code == 200
    for model in ("org/big", "big-alias"):
        assert ask(model).status_code == 404
        assert ask(model).text == ask("nothing").text.replace("nothing", model)
    assert "these are: org/small" in ask("nothing").text and "big" not in ask("nothing").text


def test_no_other_way_of_naming_a_model_gets_round_it(site):
    tgi = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
    for path, body in [
        ("/v1/completions", {"prompt": "Hi"}),  # --default-model
        ("/v1/completions", {"prompt": "Hi", "model": ""}),
        ("/v1/completions", {"prompt": "Hi", "model": "big:tokenloom"}),
        ("/models/big/v1/completions", {"prompt": "Hi", "model": "small"}),
        ("/models/big/generate", tgi),
        ("/models/small/generate", {"inputs": "Hi", "parameters": {"adapter_id": "big"}}),
        ("/v1/engines/big/embeddings", {"input": "Hi"}),
        ("/api/v1/token_check", {"prompts": [{"model": "big", "prompt": "a", "max_tokens": 1}]}),
    ]:
        assert site.door.post(path, body, headers=bearer("small")).status_code == 404, (path, body)
    assert site.door.post("/models/small/generate", tgi, headers=bearer("small")).status_code == 200


def test_over_grpc_no_name_means_the_keys_only_model(site):
    accepted = site.grpc("red").complete("Hi", model="big", max_tokens=2).accepted
    with KeyedStream(site.door.grpc_address, "small") as stream:
        stream.start(1, spec(max_tokens=1))
        stream.start(2, spec(max_tokens=2), resume=pb.Resume(accepted=accepted))

        assert stream.next(1).accepted.model == "org/small"
        assert stream.next(2).failed.reason == "model_not_found"


def test_listings_hide_other_models(site):
    def get(path, name="small"):
        return site.door.get(path, headers=bearer(name))

    for path in ("/v1/models", "/mesh/workers", "/models/small/info", "/v1/models/either"):
        assert "org/small" in get(path).text and "big" not in get(path).text
    for path in ("/info", "/v1/models/big", "/models/big/health", "/metrics"):
        assert get(path, "red").status_code == 200 != get(path).status_code
        assert "org/big" not in get(path).text
    client = site.grpc("small")
    assert [model.names[0] for model in client.models()] == ["org/small"]
    with pytest.raises(TokenloomError, match=r"these are: org/small$"):
        client.describe("big")


def test_a_listed_model_that_nobody_serves_reveals_no_other(site):
    for path in ("/v1/completions", "/v1/tokenize"):
        reply = site.door.post(path, {"prompt": "Hi", "model": "gone"}, headers=bearer("unserved"))

        assert reply.json()["error"]["message"] == "model 'gone' is not served"
    assert site.door.get("/v1/models", headers=bearer("unserved")).json()["data"] == []


def test_names_do_not_share_cached_prefixes(site):
    def cached(name, **fields):
        usage = complete(site.door, name, prompt="A secret plan. " * 8, **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(name) for name in ("red", "blue", "old")] == [False] * 3
    assert [cached(name) for name in ("red", "blue", "old")] == [True] * 3
    salted = [cached(name, cache_salt="user-1") for name in ("red", "blue", "red")]
    assert salted == [False, False, True]
