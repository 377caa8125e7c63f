"""A dialect is its own file and one line in the registry."""

import pytest

from harness.cluster import Cluster
from harness.loads.raw_http import MIB, connect, head, reply
from harness.stub_worker import script

REGISTER = """
from tests.support import toy_dialect
from tokenloom_gateway.dialects.registry import DIALECTS
DIALECTS.append(toy_dialect.DIALECT)
"""
KEY = {"x-toy-key": "k"}
HI = {"prompt": script("Hi")}


@pytest.fixture(scope="module")
def gateway(mesh):
    with Cluster() as cluster:
        cluster.registries = [mesh.registry]
        yield cluster.gateway("--api-keys", "k", setup=REGISTER)


def test_a_new_dialect_is_served_described_and_counted(gateway):
    for path in ("/toy/say", "/models/stub/toy/say"):
        assert gateway.post(path, HI, headers=KEY).json() == {"said": "Hi"}

    operation = gateway.get("/openapi.json").json()["paths"]["/toy/say"]["post"]
    assert {"x-toy-key": []} in operation["security"]
    assert 'route="/toy/say",status="200"} 2' in gateway.get("/metrics", headers=KEY).text


def test_every_layer_refuses_in_the_new_dialects_words(gateway):
    def refusal(response):
        return response.status_code, response.json()["oops"], response.json()["at"]

    def post(body, path="/toy/say", headers=KEY):
        return refusal(gateway.post(path, body, headers=headers))

    assert post(HI, headers={}) == (401, "invalid_api_key", "")
    assert post({"prompt": "a" * 9 * MIB}) == (413, "request_too_large", "")
    assert post({}) == (400, "invalid_value", "prompt")
    assert post(HI | {"top_p": 2}) == (400, "invalid_value", "nucleus")
    assert post(HI, "/models/other/toy/say") == (404, "model_not_found", "model")
    assert refusal(gateway.get("/toy/say", headers=KEY)) == (405, "method_not_allowed", "")
    with connect(gateway.port, head("POST", "/toy/say", *["a: b"] * 1001)) as connection:
        assert reply(connection) == (431, {"oops": "headers_too_large", "at": ""})
