import base64
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from harness.brake import STANDSTILL
from harness.cluster import eventually, idle, listing, load_of
from harness.loads.streams import channel_to
from harness.models.vocabulary import BOS, byte_ids
from tokenloom.v1.embed_pb2 import EmbedRequest
from tokenloom.v1.embed_pb2_grpc import EmbedServiceStub
from tokenloom_gateway.dialects.openai.embedding.vectors import packed


def vectors(mesh, given, **options):
    reply = mesh.openai.embeddings.create(
        model="stub", input=given, encoding_format="float", **options
    )
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return [entry.embedding for entry in reply.data]


def test_all_four_shapes_of_input_and_every_way_in_agree(mesh):
    pear, plum = ([BOS, *byte_ids(text)] for text in ("pear", "a ripe plum"))
    both = vectors(mesh, ["pear", "a ripe plum"])
    with channel_to(mesh.gateway.grpc_address) as channel:
        reply = EmbedServiceStub(channel).Embed(EmbedRequest(inputs=[{"text": "pear"}]))

    assert vectors(mesh, "pear") == vectors(mesh, pear) == both[:1] != both[1:]
    assert vectors(mesh, [pear, mesh.client.tokenize("a ripe plum")]) == both
    assert mesh.client.embed(["pear", plum])[0] == both[0] == list(reply.embeddings[0].values)
    assert reply.prompt_tokens == 5


def test_base64_is_little_endian_float32(mesh):
    body = {"input": "pear", "encoding_format": "base64"}
    reply = mesh.gateway.post("/v1/embeddings", body).json()

    raw = base64.b64decode(reply["data"][0]["embedding"])

    assert list(struct.unpack("<16f", raw)) == vectors(mesh, "pear")[0]
    assert reply["usage"] == {"prompt_tokens": 5, "total_tokens": 5}


@pytest.mark.parametrize(
    ("dtype", "endianness", "layout"),
    [("float32", "big", ">f4"), ("float16", "native", "=f2"), ("float16", "big", ">f2")],
)
def test_base64_in_another_type_or_byte_order(mesh, dtype, endianness, layout):
    body = {"encoding_format": "base64", "embed_dtype": dtype, "endianness": endianness}
    reply = mesh.gateway.post("/v1/embeddings", body | {"input": "pear"}).json()

    raw = base64.b64decode(reply["data"][0]["embedding"])

    assert raw == np.array(vectors(mesh, "pear")[0], layout).tobytes()


@pytest.mark.parametrize(
    ("dtype", "theirs"),
    [("bfloat16", "bfloat16"), ("fp8_e4m3", "float8_e4m3fn"), ("fp8_e5m2", "float8_e5m2")],
)
def test_narrow_types_are_rounded_as_torch_does(dtype, theirs):
    import torch

    halves = torch.arange(2**16).to(torch.int16).view(torch.float16).float()  # with every tie
    values = halves[halves.abs() <= 448]

    expected = values.to(getattr(torch, theirs)).view(torch.uint8).numpy().tobytes()

    assert packed(values.tolist(), dtype, big_endian=False) == expected


def test_a_vector_is_scaled_as_vllm_and_llama_cpp_are_asked(mesh):
    def pear(**fields):
        return np.array(vectors(mesh, "pear", extra_body=fields)[0])

    mean = np.sin(np.outer([BOS, *byte_ids("pear")], np.arange(1, 17))).mean(axis=0)

    for raw in (pear(use_activation=False), pear(normalize=False), pear(embd_normalize=-1)):
        np.testing.assert_allclose(raw, mean, atol=1e-5)
    np.testing.assert_allclose(pear(normalize=False, dimensions=4), mean[:4], atol=1e-5)
    np.testing.assert_allclose(pear(embd_normalize=1), mean / np.abs(mean).sum(), atol=1e-5)
    np.testing.assert_allclose(pear(use_activation=True), pear(), atol=1e-6)
    assert np.abs(pear(embd_normalize=0)).max() == pytest.approx(32760)


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({"truncate_prompt_tokens": 3}, [BOS, *byte_ids("pe")]),
        ({"truncate_prompt_tokens": 3, "truncation_side": "left"}, [BOS, *byte_ids("ar")]),
        ({"truncate_prompt_tokens": -1}, [BOS, *byte_ids("pear")]),
        ({"add_special_tokens": False}, byte_ids("pear")),
    ],
    ids=str,
)
def test_vllms_fields_choose_the_tokens(mesh, fields, ids):
    assert vectors(mesh, "pear", extra_body=fields) == vectors(mesh, ids)


def test_dimensions_keeps_the_start_at_unit_length(mesh):
    [whole], [short] = vectors(mesh, "pear"), vectors(mesh, "pear", dimensions=4)

    np.testing.assert_allclose(short, whole[:4] / np.linalg.norm(whole[:4]), rtol=1e-5)


def test_a_long_input_is_cut_only_on_request(mesh):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is too long: 5001 tokens"):
        vectors(mesh, ["a", "b" * 5000])

    assert vectors(mesh, "b" * 5000, extra_body={"truncate": True}) == vectors(mesh, "b" * 4095)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "input is required"),
        ({"input": ""}, "must not be empty"),
        ({"input": []}, "must not be empty"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": [[100257]]}, "check_embedding_ctx_length=False"),
        ({"input": [-1]}, "token id -1"),
        ({"input": "a" * 2**22}, "too long"),
        ({"input": "a", "dimensions": 0}, "between 1 and 16"),
        ({"input": "a", "dimensions": 2**40}, "dimensions"),
        ({"input": "a", "truncate_prompt_tokens": -2}, "truncate_prompt_tokens must be at least"),
        ({"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens must be more"),
        ({"input": "a", "truncate_prompt_tokens": 2**40, "embed_dtype": "int4"}, "embed_dtype"),
        ({"inputs": "a"}, "Did you mean input"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(mesh, body, named):
    reply = mesh.gateway.post("/v1/embeddings", body)

    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


def test_a_reply_may_pass_4_mib_and_survives_its_worker(cluster):
    workers = cluster.workers(2, "--width", 4096)
    gateway, client = cluster.gateway(), cluster.client()
    eventually(lambda: len(gateway.workers()) == 2)
    texts = [f"text {n}" for n in range(300)]

    with ThreadPoolExecutor() as pool, cluster.brake(after=1, seconds=STANDSTILL):
        call = pool.submit(
            gateway.openai(strict=False).embeddings.create, model="stub", input=texts
        )
        [busy] = eventually(lambda: [w["address"] for w in listing(client) if w["waiting"]])
        next(worker for worker in workers if worker.address == busy).signal(signal.SIGSTOP)

    assert np.array([entry.embedding for entry in call.result().data]).shape == (300, 4096)


def test_a_client_that_leaves_stops_the_work(cluster):
    cluster.workers(1, "--step-seconds", 0.5)
    gateway, client = cluster.gateway(), cluster.client()

    with ThreadPoolExecutor() as pool:
        create = gateway.openai().embeddings.create
        call = pool.submit(create, model="stub", input=["a" * 2000] * 100, timeout=4)
        eventually(lambda: load_of(client, "running"))

    assert isinstance(call.exception(), openai.APITimeoutError)
    eventually(lambda: idle(client))
