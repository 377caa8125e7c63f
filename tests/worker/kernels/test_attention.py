"""Attention over long contexts, in each dtype of the cache."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from harness.models.checkpoints import (
    in_float32,
    logits_after,
    save_checkpoint,
    served,
    tiny_model,
    tuned,
)
from tokenloom_service.findings import Fault
from tokenloom_worker.batch import Chunk, blocks_for
from tokenloom_worker.kernels.cpu.program import Count

TOKENS, BLOCKS = 1100, 72  # three parts, of which the last is short
IDS = np.random.default_rng(0).integers(11, 250, TOKENS).tolist()
LONG = {"max_position_embeddings": 1200}
MODELS = {
    "llama": lambda: tiny_model(num_key_value_heads=1, head_dim=24, **LONG),
    "sinks and a window": lambda: tiny_model(
        "gpt_oss", sliding_window=300, num_local_experts=3, **LONG
    ),
    "cap": lambda: tiny_model("gemma2", sliding_window=21, num_key_value_heads=3, **LONG),
    # One layer: in later ones, the cache's rounding would tip the choice of groups in many rows.
    "indexer": lambda: tiny_model(
        "qwen4_text", num_hidden_layers=1, layer_types=["full_attention"], **LONG
    ),
}
# Of the root mean square error in the logits, as a share of their own.
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2, "int8": 3e-2}
QUICK = [("llama", "float16"), ("llama", "float32"), ("cap", "float16")]
SLOW = [("llama", "bfloat16"), ("llama", "int8"), ("sinks and a window", "float16")]
SLOW += [("indexer", "float16"), ("cap", "int8")]


@pytest.fixture(
    scope="module",
    params=[*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)],
    ids=", ".join,
)
def case(request):
    name, dtype = request.param
    return MODELS[name](), dtype


def graph_of(case, threads):
    model, dtype = case
    return tuned(model, threads, 3 * BLOCKS, TOKENS, 1200, cache_dtype=dtype)


def chunk(start, end, blocks=range(BLOCKS), ids=IDS):
    return Chunk(ids[start:end], start, blocks, True, wants_all_logits=True)


@pytest.fixture(scope="module")
def whole(case):
    return graph_of(case, 1).forward([chunk(0, TOKENS)]).copy()


def test_logits_follow_transformers(case, whole):
    model, dtype = case
    expected = in_float32(model)(torch.tensor([IDS]), use_cache=False).logits[0].numpy()

    # Rounding may tip a choice of experts in a few rows.
    errors = np.sqrt(np.square(whole - expected).mean(axis=1)) / expected.std()
    assert np.quantile(errors, 0.95) < TOLERANCES[dtype]
    assert dtype == "float32" or np.median(errors) > TOLERANCES["float32"]


def test_chunks_and_split_spans_give_the_same_bits(case, whole):
    graph, ends = graph_of(case, 5), [0, 130, 509, 511, 512, 513, 515, 1020, 1027, 1099, 1100]
    blocks = np.random.default_rng(1).permutation(3 * BLOCKS)[:BLOCKS].tolist()
    split = 0

    for start, end in pairwise(ends):
        assert graph.forward([chunk(start, end, blocks)]).tobytes() == whole[start:end].tobytes()
        split += graph._step.counts[Count.SPLIT_SPANS]

    assert split or case[1] == "float32"


def test_sequences_that_share_blocks_give_the_same_bits(case, whole):
    graph, shared = graph_of(case, 2), 37  # blocks, which end within a stretch
    graph.forward([chunk(0, shared * 16)])
    tables = [[*range(shared), *range(own * BLOCKS, own * BLOCKS + 35)] for own in (1, 2)]
    ends = (1050, 600)
    for table, end in zip(tables, ends, strict=True):
        graph.forward([chunk(shared * 16, end, table)])

    rows = graph.forward([chunk(end, end + 1, t) for t, end in zip(tables, ends, strict=True)])

    assert rows.tobytes() == whole[list(ends)].tobytes()


def test_what_a_block_held_before_does_not_matter(case, whole):
    graph = graph_of(case, 2)
    for pool, blocks in graph.cache._blocks.items():
        if pool.value != "state":
            blocks.view(np.int32)[: blocks_for(30)] = -1  # NaN in every dtype

    assert graph.forward([chunk(0, 30)]).tobytes() == whole[:30].tobytes()


def test_the_default_is_16_bits_unless_the_weights_are_float32(tiny_checkpoint):
    options = [{}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "kv_cache_dtype": "float32"}]
    exact, default, wide = (served(tiny_checkpoint, **given) for given in options)
    specs = [model.backend.network.cache.spec for model in (exact, default, wide)]

    assert [spec.dtype for spec in specs] == ["float32", "float16", "float32"]
    assert 2 * specs[1].block_bytes == specs[2].block_bytes
    assert default.info.numerics_id != wide.info.numerics_id
    assert default.info.model_fingerprint == wide.info.model_fingerprint


@pytest.mark.slow
def test_int8_takes_nine_bits_a_number_and_its_blocks_can_be_copied(tmp_path):
    folder = save_checkpoint(tmp_path, tiny_model(head_dim=32))
    first, second = (served(folder, kv_cache_dtype="int8").backend.network for _ in range(2))
    first.forward([chunk(0, 16, [3])])
    block = first.cache.export_block(3)
    second.cache.import_block(5, block)

    assert len(block) == first.cache.spec.block_bytes == 2 * 2 * 2 * 32 * 16 * 9 // 8
    there = second.forward([chunk(16, 20, [5, 6])])
    assert there.tobytes() == first.forward([chunk(16, 20, [3, 4])]).tobytes()


def test_values_past_float16_are_refused_with_a_remedy_that_works(tmp_path):
    model = tiny_model(dtype=torch.bfloat16)
    model.model.layers[0].self_attn.v_proj.weight.mul_(2**20)
    folder = save_checkpoint(tmp_path, model)

    with pytest.raises(Fault, match=r"(?s)overflow the float16 KV cache.*--kv-cache-dtype float32"):
        served(folder)
    assert np.isfinite(logits_after(served(folder, kv_cache_dtype="float32"), IDS[:9])).all()


def test_transformers_refuses_a_dtype_that_is_not_its_own(tiny_checkpoint):
    with pytest.raises(Fault, match=r"--kv-cache-dtype int8 needs the tuned decoder.*is float32"):
        served(tiny_checkpoint, engine="transformers", kv_cache_dtype="int8")
    own = served(tiny_checkpoint, engine="transformers", kv_cache_dtype="float32")
    assert own.backend.network.cache.spec.dtype == "float32"
