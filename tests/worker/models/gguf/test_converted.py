"""Files from llama.cpp's converter, against transformers on the models that it was given."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

from harness.models.checkpoints import logits_in_steps
from tests.worker.models.gguf.converted import CASES, VOCABULARY, original
from tokenloom_worker.checkpoint.gguf.architectures import ARCHITECTURES, config_of
from tokenloom_worker.checkpoint.gguf.file import GgufFile
from tokenloom_worker.checkpoint.gguf.tensors import GgufTensors
from tokenloom_worker.checkpoint.quant.encodings import Encoding
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.loading.backends.tuned import Limits, record
from tokenloom_worker.loading.layer_check.reference import Reference
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.models.families import decoder_spec
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.ranks.group import Ranks

IDS = np.random.default_rng(0).integers(3, VOCABULARY, size=60).tolist()
Type = gguf.GGMLQuantizationType


def config_in_transformers(file):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(config_of(file))))


def weights_in(file):
    spec, floats = decoder_spec(config_in_transformers(file)), WeightFormat.of(torch.float32)
    return DecoderWeights(spec, GgufTensors(file), torch.float32, lambda matrix: floats)


def rewritten(file, path, type_of=lambda name: Type.F32, edit=lambda tensors: None):
    """`type_of` is asked only about the matrices that can be quantised."""
    tensors = {name: file.read(name).numpy() for name in file.tensors}
    edit(tensors)
    writer = gguf.GGUFWriter(path, "")
    for name, values in tensors.items():
        fits = values.ndim > 1 and name.endswith(".weight") and values.shape[-1] % 32 == 0
        kind = type_of(name) if fits else Type.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (copy := GgufFile(path)).metadata = file.metadata
    return copy


def assert_same_tensors(file, other):
    ours, theirs = GgufTensors(file), GgufTensors(other)
    assert ours.shapes == theirs.shapes
    assert all(torch.equal(ours.read(name), theirs.read(name)) for name in ours.shapes)


@pytest.mark.parametrize("name", CASES)
def test_the_tuned_decoder_gives_the_originals_logits(converted, name):
    weights = weights_in(converted(name))
    assert weights.findings() == []

    graph = record(weights, Placement(torch.device("cpu"), 2), Limits(64, 64), Ranks())

    expected = original(name)(torch.tensor([IDS]), use_cache=False).logits[0]
    np.testing.assert_allclose(logits_in_steps(graph, IDS), expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_transformers_loads_the_tensors_by_their_names(converted, name, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # which Reference would leave set
    config = config_in_transformers(file := converted(name))

    reference = Reference(config, GgufTensors(file))
    (logits,) = reference.logits(range(config.num_hidden_layers), IDS, strides=[1])

    expected = original(name)(torch.tensor([IDS]), use_cache=False).logits[0]
    np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_only_the_vision_models_architectures_have_no_case(converted):
    tried = {converted(name).metadata["general.architecture"] for name in CASES}

    assert ARCHITECTURES.keys() - tried == {"qwen3vl", "qwen3vlmoe"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama-fused", Type.Q4_0),
        ("mixtral", Type.Q8_0),
        ("qwen3.5", Type.Q5_0),
        ("gemma4-moe", Type.Q5_0),
        ("qwen3-next", Type.Q8_0),
        ("qwen3.5-moe-fused", Type.Q4_0),
        ("gemma4-moe", Type.Q8_0),
        ("gpt-oss", Type.MXFP4),
    ],
)
def test_encoded_matrices_hold_the_values_that_are_read(converted, tmp_path, name, kind):
    tensors = GgufTensors(rewritten(converted(name), tmp_path / "m.gguf", lambda name: kind))
    kind = Type.Q8_0 if kind == Type.Q5_0 else kind

    for key, shape in tensors.shapes.items():
        if len(shape) == 1 or key.endswith(("_bias", "conv1d.weight")):
            assert tensors.encoding(key) is None
            continue
        for index in range(shape[0]) if len(shape) == 3 else [None]:
            encoding, blocks, order = tensors.read_encoded(key, index)
            expected = tensors.read(key, index)
            expected = expected.T if name == "gpt-oss" and index is not None else expected
            assert encoding == tensors.encoding(key) == Encoding[kind.name]
            np.testing.assert_array_equal(
                gguf.dequantize(blocks.numpy(), kind),
                expected if order is None else expected[:, order],
            )


def test_a_matrix_has_no_encoding_if_its_parts_differ_or_the_kernels_lack_it(converted, tmp_path):
    kinds = {"blk.0.ffn_up_exps.weight": Type.Q4_0, "blk.0.attn_q.weight": Type.Q5_1}
    file = rewritten(converted("gpt-oss"), tmp_path / "m.gguf", lambda n: kinds.get(n, Type.Q8_0))
    tensors, exact = GgufTensors(file), GgufTensors(converted("gpt-oss"))

    assert tensors.encoding("model.layers.1.mlp.experts.gate_up_proj") == Encoding.Q8_0
    for name in (
        "model.layers.0.mlp.experts.gate_up_proj",
        "model.layers.0.self_attn.q_proj.weight",
    ):
        assert tensors.encoding(name) is None
        torch.testing.assert_close(tensors.read(name), exact.read(name), atol=0.06, rtol=0)


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "gpt-oss"])
def test_a_part_is_that_of_the_whole(converted, name):
    tensors = GgufTensors(converted(name))

    for key, shape in tensors.shapes.items():
        assert (whole := tensors.read(key)).shape == shape
        assert len(shape) == 1 or torch.equal(tensors.read(key, 1), whole[1])


def test_an_early_qwen3_next_file_has_the_projections_as_transformers_does(converted, tmp_path):
    file, model = converted("qwen3-next"), original("qwen3-next")

    def fuse(tensors):
        for index in (0, 2):
            del tensors[f"blk.{index}.attn_qkv.weight"], tensors[f"blk.{index}.attn_gate.weight"]
            fused = model.model.layers[index].linear_attn.in_proj_qkvz.weight
            tensors[f"blk.{index}.ssm_in.weight"] = fused.numpy()

    assert_same_tensors(rewritten(file, tmp_path / "m.gguf", edit=fuse), file)


def test_phi3s_projections_may_be_stored_apart(converted, tmp_path):
    def split(tensors):
        for index in range(2):
            parts = np.split(tensors.pop(f"blk.{index}.attn_qkv.weight"), [32, 48])
            tensors |= {
                f"blk.{index}.attn_{x}.weight": p for x, p in zip("qkv", parts, strict=True)
            }

    file = converted("phi3")
    assert_same_tensors(rewritten(file, tmp_path / "m.gguf", edit=split), file)


def test_layers_that_predict_further_tokens_are_left_out(converted):
    file = converted("glm-4.5")
    file.metadata |= {"glm4moe.block_count": 4, "glm4moe.nextn_predict_layers": 1}
    file.tensors["blk.3.nextn.eh_proj.weight"] = file.tensors["blk.2.attn_q.weight"]

    assert config_of(file) == config_of(converted("glm-4.5"))
    assert_same_tensors(file, converted("glm-4.5"))


def test_a_tensor_that_has_no_place_or_is_missing_is_a_fault(converted):
    file = converted("llama")
    file.tensors["blk.1.attn_k.scale"] = file.tensors.pop("blk.1.attn_k.bias")

    assert [(f.status, f.names) for f in weights_in(file).findings()] == [
        ("fault", ["model.layers.1.self_attn.k_proj.bias"]),
        ("fault", ["model.layers.1.attn_k.scale"]),
    ]
