"""--quantize int8."""

import numpy as np
import pytest
import torch

from harness.cluster import SMOLLM
from harness.loads.perplexity import PYTHON_MANUAL, perplexity
from harness.models.checkpoints import (
    logits_after,
    on_the_grid,
    save_checkpoint,
    served,
    tiny_model,
    tuned,
)
from tokenloom_service.findings import Fault
from tokenloom_worker.batch import Chunk
from tokenloom_worker.kernels.formats import WeightFormat


@pytest.mark.parametrize(
    "options",
    [{"attention_bias": True}, {"tie_word_embeddings": True, "hidden_size": 150}],
    ids=["biases", "tied head"],
)
def test_weights_that_it_holds_exactly_give_transformers_logits(options):
    model, ids = on_the_grid(tiny_model(**options)), list(range(5, 115))
    chunk = Chunk(ids, 0, range(7), True, wants_all_logits=True)

    logits = tuned(model, format_of=WeightFormat.INT8).forward([chunk])

    np.testing.assert_allclose(logits, model(torch.tensor([ids])).logits[0], atol=2e-3)


@pytest.mark.slow
def test_each_matrix_may_have_its_own_format():
    model, ids = on_the_grid(tiny_model()), list(range(5, 25))  # every format holds these exactly
    formats = {"embed_tokens": "float16", "down_proj": "int8", "o_proj": "bfloat16"}

    def format_of(matrix):
        return WeightFormat.named(formats.get(matrix.name.rpartition(".")[2], "float32"))

    chunk = Chunk(ids, 0, range(2), True, wants_all_logits=True)
    logits = tuned(model, format_of=format_of).forward([chunk])

    np.testing.assert_allclose(logits, model(torch.tensor([ids])).logits[0], atol=2e-3)
    assert logits.tobytes() != tuned(model).forward([chunk]).tobytes()  # int8 rounds its inputs


def test_a_nan_is_not_lost_in_integers():
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight[3] = torch.nan

    assert np.isnan(
        tuned(model, format_of=WeightFormat.INT8).forward([Chunk([5], 0, [0], True)])
    ).all()


@pytest.mark.slow
def test_perplexity_is_within_one_percent():
    plain, int8 = (
        perplexity(served(SMOLLM, quantize=how, kv_cache_gb=0.1), PYTHON_MANUAL, 1024)
        for how in ("none", "int8")
    )

    assert 5 < plain < 30 and plain != int8 < 1.01 * plain


def test_it_is_the_same_model_with_other_numerics(tiny_checkpoint):
    plain, int8 = (served(tiny_checkpoint, quantize=how) for how in ("none", "int8"))

    assert int8.info.model_fingerprint == plain.info.model_fingerprint
    assert int8.info.numerics_id != plain.info.numerics_id
    assert int8.info.dtype == "int8"
    np.testing.assert_allclose(*(logits_after(m, [1, 40, 41]) for m in (plain, int8)), atol=0.15)


def test_a_model_that_it_cannot_quantise_is_refused_with_the_reason(tmp_path):
    with pytest.raises(Fault, match=r"--quantize int8.*gelu"):
        served(save_checkpoint(tmp_path, tiny_model(hidden_act="gelu")), quantize="int8")
