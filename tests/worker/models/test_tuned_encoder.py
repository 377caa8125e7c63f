"""The tuned encoder against transformers, and the choice between the two."""

import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
import transformers

from harness.cluster import ROOT
from harness.models.checkpoints import served
from tokenloom_service.process import ServiceError
from tokenloom_worker.kernels.cpu.encoder.curves import gelu
from tokenloom_worker.kernels.cpu.vector import LANES, floats_at, load, store
from tokenloom_worker.models import encoder
from tokenloom_worker.models.encoder import FAMILIES, TunedEncoder
from tokenloom_worker.models.hf.encoders.encoder import Encoder
from tokenloom_worker.runtimes.local.embedder import _group_in_order

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Around the edges of a tile, a block of queries, a task's rows and a span.
LENGTHS = [1, 2, 7, 16, 17, 33, 97, 257, 298]


def tiny(family="bert", **changes):
    """Its widths fill no whole group of columns, and the inner one takes two products."""
    sizes = {"hidden_size": 96, "num_attention_heads": 3, "num_hidden_layers": 2, "vocab_size": 99}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 777
    config = transformers.AutoConfig.for_model(
        family, max_position_embeddings=300, **sizes | changes
    )
    model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    draws = np.random.RandomState(0)  # torch's draws vary by processor
    for name, weight in model.named_parameters():  # a new model's biases and norms do nothing
        centre = "norm.weight" in name.lower()
        weight.copy_(torch.from_numpy(draws.uniform(centre - 0.25, centre + 0.25, weight.shape)))
    return model


def drawn(below, lengths=LENGTHS):
    """Pad tokens are among these, and RoBERTa gives those no position."""
    draws = np.random.RandomState(1)
    return [draws.randint(below, size=length).tolist() for length in lengths]


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((name, {}) for name in FAMILIES), ("bert", {"num_attention_heads": 1})],
)
def test_states_match_transformers(family, changes):
    model, inputs = tiny(family, **changes), drawn(99)
    types = drawn(2) if hasattr(model.config, "type_vocab_size") else None
    alone = [
        Encoder(model).states([ids], types and [types[index]])[0]
        for index, ids in enumerate(inputs)
    ]

    states = TunedEncoder(model, threads=2).states(inputs, types)

    torch.testing.assert_close(states, alone, atol=5e-5, rtol=0)


def test_bits_depend_on_neither_the_batch_nor_the_threads_nor_the_rows_asked_for():
    model, inputs = tiny("mpnet"), drawn(99, LENGTHS * 3)  # more tokens than fit in one pass
    one, three = TunedEncoder(model, threads=1), TunedEncoder(model, threads=3)
    alone = [one.states([ids])[0] for ids in inputs]

    together, firsts = three.states(inputs), three.states(inputs, first_only=True)

    torch.testing.assert_close(together, alone, atol=0, rtol=0)
    torch.testing.assert_close(firsts, [states[:1] for states in alone], atol=0, rtol=0)


def test_an_input_that_overflows_spoils_no_other():
    model = tiny()
    model.embeddings.word_embeddings.weight[5] = torch.inf
    tuned = TunedEncoder(model, threads=1)
    expected = tuned.states([[1, 2, 3]])[0]

    before, spoilt, after = tuned.states([[1, 2, 3], [5, *[4] * 40], [1, 2, 3]])

    assert spoilt.isnan().all()
    assert before.equal(expected) and after.equal(expected)


@pytest.mark.parametrize(
    ("ids", "types"), [([99], None), ([-1], None), ([1], [[2]]), ([1] * 301, None)]
)
def test_an_index_outside_its_table_reaches_no_kernel(ids, types):
    with pytest.raises(IndexError):
        TunedEncoder(tiny(), threads=1).states([ids], types)


def test_gelu_is_accurate():
    @numba.njit
    def in_place(values):
        start = floats_at(values.ctypes.data)
        for index in range(0, len(values), LANES):
            store(start, index, gelu(load(start, index)))

    x = np.float32([*np.linspace(-10, 10, 4094), -1e30, 1e30])
    expected = torch.nn.functional.gelu(torch.from_numpy(x).double())

    in_place(x)

    np.testing.assert_allclose(x, expected, atol=2e-7, rtol=1e-7)


def test_packed_batches_are_small_and_hold_every_input_once():
    inputs = [[0] * length for length in (900, 700, 68, 1, 767, 2)]

    assert list(_group_in_order(inputs)) == [[0], [1], [2, 3], [4], [5]]
    assert [len(batch) for batch in _group_in_order([[0] * 25] * 32)] == [16, 16]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def save(**changes):
        folder = tmp_path_factory.mktemp("encoder")
        tiny(vocab_size=len(tokenizer), **changes).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return save


def test_it_serves_unless_the_engine_or_the_dtype_rules_it_out(saved):
    folder, inputs = saved(), drawn(99)
    tuned, plain = served(folder, engine="tuned"), served(folder, engine="transformers")

    assert tuned.backend.description == "the tuned encoder"
    assert not plain.backend.encoder.tuned
    assert not served(folder, dtype="bfloat16").backend.encoder.tuned
    assert tuned.info.numerics_id != plain.info.numerics_id
    vectors = (model.backend.encoder.embed(inputs) for model in (tuned, plain))
    np.testing.assert_allclose(*vectors, atol=1e-5)


def test_transformers_serves_what_the_kernels_lack(saved, caplog):
    folder = saved(hidden_act="relu")
    caplog.set_level("INFO")

    assert not served(folder).backend.encoder.tuned
    assert "lacks the activation relu" in caplog.text
    with pytest.raises(ServiceError, match="--engine tuned needs the tuned encoder, which lacks"):
        served(folder, engine="tuned")


def test_transformers_serves_if_the_states_differ_at_start_up(saved, monkeypatch, caplog):
    monkeypatch.setattr(encoder.TunedEncoder, "_positions", lambda _, ids, __: np.zeros_like(ids))

    model = served(saved())

    assert not model.backend.encoder.tuned
    assert "differs from transformers" in caplog.text
    assert np.isfinite(model.backend.encoder.embed([[1, 2]])).all()


PROBE = """
import hashlib, os, torch
from tokenloom_worker.kernels.cpu import vector
vector.HAS_AVX512 ^= "PROBE_OTHER_TILES" in os.environ
from tests.worker.models.test_tuned_encoder import TunedEncoder, drawn, tiny
states = torch.cat(TunedEncoder(tiny(), threads=2).states(drawn(99)))
print(hashlib.sha256(states.numpy().tobytes()).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for AVX2")
def test_avx2_and_the_other_shape_of_tile_give_the_same_bits(tmp_path):
    def digest(**env):
        command = [sys.executable, "-c", PROBE]
        return subprocess.check_output(command, env=os.environ | env, cwd=ROOT)

    avx2 = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx2,+fma"}

    assert digest(**avx2, NUMBA_CACHE_DIR=str(tmp_path), PROBE_OTHER_TILES="1") == digest()
