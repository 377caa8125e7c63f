"""Every backend's KV cache, as an object."""

import pytest
import torch

from harness.engine import run_together
from harness.models.checkpoints import logits_after, save_checkpoint, served, tiny_model, tuned
from tokenloom_worker.batch import Chunk
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.kv_cache import LayerGroup, Pool
from tokenloom_worker.runtimes.native.runtime import scheduler_for

IDS = list(range(5, 40))


def on_a_gpu(folder):
    pytest.importorskip("triton")
    from tests.support.cuda.gpu import gpu_graph

    return gpu_graph(tiny_model(dtype=torch.float16, num_hidden_layers=1))


NETWORKS = {
    "cpu": lambda folder: served(folder).backend.network,
    "transformers": lambda folder: served(folder, engine="transformers").backend.network,
    "gpu": pytest.param(on_a_gpu, marks=pytest.mark.triton),
}


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_exported_blocks_give_the_same_bits_in_another_replica(tiny_checkpoint, network):
    first, second = network(tiny_checkpoint), network(tiny_checkpoint)
    first.forward([Chunk(IDS[:32], 0, [3, 1], False)])
    expected = first.forward([Chunk(IDS[32:], 32, [3, 1, 2], True)]).tobytes()

    for source, target in ((3, 5), (1, 6)):
        second.cache.import_block(target, data := first.cache.export_block(source))
        assert len(data) == first.cache.spec.block_bytes

    assert second.forward([Chunk(IDS[32:], 32, [5, 6, 7], True)]).tobytes() == expected


def test_layers_are_grouped_by_their_windows():
    sliding = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}

    spec = tuned(tiny_model("qwen2", num_hidden_layers=3, head_dim=16, **sliding)).cache.spec

    assert spec.groups == (LayerGroup(1, 64), LayerGroup(2, 64, window=21, pool=Pool.WINDOW))
    assert (spec.dtype, spec.block_bytes, spec.paged) == ("float32", 3 * 64 * 16 * 4, True)


@pytest.mark.parametrize("engine", ["tuned", "transformers"])
def test_a_context_may_be_longer_than_the_window_pool(tmp_path, engine):
    layers = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
    original = tiny_model("gemma3_text", max_position_embeddings=512, **layers)
    spec = served(save_checkpoint(tmp_path, original), engine=engine).backend.network.cache.spec
    model = served(
        tmp_path, engine=engine, max_running=1, kv_cache_gb=25 * spec.block_bytes / 2**30
    )
    ids = [5 + index * 7 % 201 for index in range(400)]
    assert 0 < model.engine.window_blocks * 16 < len(ids) / 2
    expected = original(torch.tensor([ids])).logits[0, -1].detach()
    sequence = Sequence(ids, SamplingParams(max_tokens=1), credit=1, top_logprobs=0)

    assert logits_after(model, ids) == pytest.approx(expected.numpy(), abs=2e-4)
    (sampled,) = run_together(model, [sequence])
    assert sampled.score.logprob == pytest.approx(expected.log_softmax(0).max().item(), abs=2e-4)


def test_a_models_own_state_is_not_shared_as_a_prefix(tmp_path):
    model = served(save_checkpoint(tmp_path, tiny_model("mamba")))

    assert not scheduler_for(model).cache.shares_prefixes
