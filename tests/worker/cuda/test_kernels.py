"""The Triton kernels against transformers, and against themselves in other batches."""

import copy

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from harness.models.checkpoints import on_the_grid, tiny_model
from tests.support.cuda.gpu import gpu_graph
from tokenloom_worker.batch import Chunk
from tokenloom_worker.loading.backends import on_gpu
from tokenloom_worker.models.trial import relative_error

pytestmark = pytest.mark.triton

IDS = np.random.default_rng(0).integers(5, 250, 300).tolist()
BLOCKS = np.random.default_rng(0).permutation(40).tolist()
ONE_LAYER = {"num_hidden_layers": 1}
VARIANTS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3, tied": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True, **ONE_LAYER}),
    "window, ungrouped": ("mistral", {"sliding_window": 21, "num_attention_heads": 2, **ONE_LAYER}),
}


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0].float().numpy()


@pytest.mark.parametrize(("family", "options"), VARIANTS.values(), ids=VARIANTS)
def test_logits_match_transformers_in_float32(family, options):
    graph, expected = gpu_graph(model := tiny_model(family, **options)), logits_of(model, IDS[:35])

    for start, end in [(0, 30), (30, 34), (34, 35)]:
        logits = graph.forward([Chunk(IDS[start:end], start, BLOCKS, True)])
        np.testing.assert_allclose(logits[0], expected[end - 1], atol=5e-4)


def test_int8_weights_on_its_grid_give_transformers_logits():
    model = on_the_grid(tiny_model(hidden_size=102, **ONE_LAYER))

    logits = gpu_graph(model, int8=True).forward([Chunk(IDS[:9], 0, [0], True)])

    np.testing.assert_allclose(logits[0], logits_of(model, IDS[:9])[-1], atol=5e-4)


def test_float16_is_about_as_accurate_as_transformers_own():
    model, ids = tiny_model(dtype=torch.float16), IDS[:16]
    exact = logits_of(copy.deepcopy(model).float(), ids)

    logits = gpu_graph(model).forward([Chunk(ids, 0, [0], True, wants_all_logits=True)])

    assert relative_error(logits, exact) <= 1.5 * relative_error(logits_of(model, ids), exact)


@pytest.mark.slow
def test_a_window_gives_the_same_bits_split_or_whole_alone_or_in_a_batch():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
    model = tiny_model("mistral", sliding_window=30, intermediate_size=30, **heads, **ONE_LAYER)
    graph, last = gpu_graph(model, step_tokens=300, context=512), Chunk(IDS[-1:], 299, BLOCKS, True)
    graph.forward([Chunk(IDS[:280], 0, BLOCKS, False)])
    chunked = graph.forward([Chunk(IDS[280:], 280, BLOCKS, True)])

    split = graph.forward([last])
    assert graph._step.merge_count[0] == 1
    graph._layout.part_rows = 0
    whole = graph.forward([Chunk([7] * 3, 0, [50], True), last])[1:]
    assert graph._step.merge_count[0] == 0

    np.testing.assert_allclose(split[0], logits_of(model, IDS)[-1], atol=5e-4)
    assert chunked.tobytes() == split.tobytes() == whole.tobytes()


def test_a_prefix_of_several_parts_and_later_parts_fold_as_the_whole_context_does():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
    graph = gpu_graph(tiny_model(dtype=torch.float16, **heads, **ONE_LAYER), context=1024)
    graph.cache.slots.copy_(torch.randn(graph.cache.slots.shape, generator=torch.manual_seed(0)))
    chunk = Chunk(IDS[:3], 1000, range(64), True, wants_all_logits=True)

    split = graph.forward([chunk])
    assert graph._step.merges[3] == 3  # parts, of which the first has 512 positions
    graph._layout.part_rows = 0

    assert graph.forward([chunk]).tobytes() == split.tobytes()


def test_a_nan_spoils_neither_earlier_tokens_nor_neighbours():
    model = tiny_model(**ONE_LAYER)
    model.model.embed_tokens.weight[9] = torch.nan
    chunks = [Chunk([5, 6, 9, 7], 0, [0], True, wants_all_logits=True), Chunk([5], 0, [1], True)]

    logits = gpu_graph(model).forward(chunks)

    assert np.isfinite(logits).all(axis=1).tolist() == [True, True, False, False, True]


def test_the_trial_at_load_notices_bits_that_depend_on_the_batch(caplog):
    graph = gpu_graph(tiny_model(**ONE_LAYER))
    assert on_gpu.try_largest_step(graph, 250, 4)

    forward = graph.forward
    graph.forward = lambda chunks: forward(chunks) + np.float32(1e-5 * len(chunks[0].token_ids))

    assert not on_gpu.try_largest_step(graph, 250, 4)
    assert "depend on the batch" in caplog.text
