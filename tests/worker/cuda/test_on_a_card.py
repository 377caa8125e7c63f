"""What only a card can show: bfloat16, tensor cores, CUDA graphs and real workers."""

import copy

import numpy as np
import pytest
import torch
import transformers

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from harness.cluster import TOKENLOOM, eventually
from harness.models.checkpoints import logits_after, save_checkpoint, served, tiny_model
from tests.support.cuda.gpu import gpu_graph
from tokenloom_service.findings import Fault
from tokenloom_worker.batch import Chunk
from tokenloom_worker.models.trial import relative_error

pytestmark = pytest.mark.gpu

IDS = np.random.default_rng(0).integers(1000, size=1000).tolist()
BLOCKS = list(range(63))


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float16], ids=str)
def model(request):
    """Two layers of Llama-3-8B's shape."""
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=16384, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=request.param)
    return model.requires_grad_(False).eval()


def test_the_error_is_near_that_of_transformers_in_the_same_dtype(model):
    def logits_of(model):
        return model.cuda()(torch.tensor([IDS]).cuda()).logits[0].float().cpu().numpy()

    theirs, exact = logits_of(copy.deepcopy(model)), logits_of(copy.deepcopy(model).float())
    graph = gpu_graph(model, step_tokens=1280, context=1024)
    ours = graph.forward([Chunk(IDS, 0, BLOCKS, True, wants_all_logits=True)])

    assert relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)


@pytest.mark.parametrize("int8", [False, True])
def test_bits_are_equal_alone_in_a_batch_of_256_chunked_and_cached(model, int8):
    graph = gpu_graph(model, int8, blocks=400, step_tokens=1280, context=1024)
    whole = graph.forward([Chunk(IDS, 0, BLOCKS, True)]).tobytes()
    last, others = Chunk(IDS[-1:], 999, BLOCKS, True), range(100, 355)

    assert graph.forward([last]).tobytes() == whole
    assert graph.forward([*(Chunk([n], 0, [n], True) for n in others), last])[-1].tobytes() == whole
    for size in (7, 37, 200):
        for start in range(0, 1000, size):
            logits = graph.forward([Chunk(IDS[start : start + size], start, BLOCKS, True)])
        assert logits.tobytes() == whole


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_split_between_two_cards_answers_as_on_one(cluster, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", tiny_model(hidden_size=150))
    for name, ranks in (("whole", 1), ("split", 2)):
        flags = ("--device", "cuda", "--kv-cache-gb", 1, "--name", name, "--tensor-parallel", ranks)
        cluster.workers(1, folder, *flags, command=[*TOKENLOOM, "worker"])
    client, options = cluster.client(), {"max_tokens": 200, "seed": 1, "ignore_eos": True}
    eventually(lambda: len(client.workers()) == 2)

    whole, split = (client.complete("Hi", model=m, **options).result() for m in ("whole", "split"))

    assert split.token_ids == whole.token_ids


def test_the_generic_path_and_embeddings_run_there(tmp_path):
    folder = save_checkpoint(tmp_path, tiny_model(hidden_act="gelu"))
    card, cpu = (served(folder, device=device) for device in ("cuda", "cpu"))

    assert card.on_gpu and card.info.embedding_dimensions == cpu.info.embedding_dimensions > 0
    np.testing.assert_allclose(*(logits_after(m, [1, 40, 41]) for m in (card, cpu)), atol=1e-3)


def test_a_cache_that_cannot_fit_is_refused(tiny_checkpoint):
    with pytest.raises(Fault, match="--kv-cache-gb"):
        served(tiny_checkpoint, device="cuda", kv_cache_gb=10_000)
