"""Logits are equal bit for bit, however the scheduler happens to compute them."""

import numpy as np
import pytest
import torch
import transformers

from harness.checkpoints import tiny_model, tuned
from harness.cluster import SMOLLM
from tokenloom_worker.batch import Chunk
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.kernels.formats import WeightFormat

RNG = np.random.default_rng(0)
SHARED = RNG.integers(5, 250, 35).tolist()
PROMPTS = [SHARED + RNG.integers(5, 250, n).tolist() for n in (1, 9, 26)] + [[7], [8] * 16]
ANSWER_TOKENS = 18


def generate(graph, prompts, *, blocks=64, max_running=8, step_tokens=200, pool=None):
    """The bytes of each prompt's logits, and how many tokens were computed to get them all."""
    scheduler = Scheduler(pool or CacheManager(blocks), StepCostModel(64), max_running, step_tokens)
    logits = {
        Sequence(p, SamplingParams(max_tokens=ANSWER_TOKENS), credit=99): b"" for p in prompts
    }
    for sequence in logits:
        scheduler.add(sequence)
    computed = 0
    while plan := scheduler.schedule():
        rows = iter(graph.forward([chunk for _, chunk in plan]))
        for sequence, chunk in plan:
            token = None
            if chunk.wants_logits:
                row = next(rows)
                logits[sequence] += row.tobytes()
                token = int(row.argmax())
            scheduler.record(sequence, len(chunk.token_ids), token)
            computed += len(chunk.token_ids)
    return list(logits.values()), computed


@pytest.fixture(
    scope="module", params=["smollm", "window", "qk norm", "int8", "gemma2", "gemma3_text"]
)
def model(request):
    if request.param == "smollm":
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM).requires_grad_(False)
    if request.param == "window":
        return tiny_model("mistral", torch.float16, sliding_window=21)
    if request.param.startswith("gemma"):
        layer_types = ["sliding_attention", "full_attention"]
        return tiny_model(request.param, sliding_window=21, layer_types=layer_types)
    if request.param == "int8":
        model = tiny_model(hidden_size=150)
        model.packed_as = WeightFormat.INT8
        return model
    return tiny_model("qwen3", num_key_value_heads=6)


def graph_of(model, threads=2):
    return tuned(model, threads, format_of=getattr(model, "packed_as", None))


@pytest.fixture(scope="module")
def graph(model):
    return graph_of(model)


@pytest.fixture(scope="module")
def alone(graph):
    return [generate(graph, [prompt])[0][0] for prompt in PROMPTS]


def test_in_a_batch(graph, alone):
    assert generate(graph, PROMPTS)[0] == alone


@pytest.mark.parametrize("step_tokens", [5, 17])
def test_chunked_differently(graph, alone, step_tokens):
    assert generate(graph, PROMPTS, max_running=4, step_tokens=step_tokens)[0] == alone


def test_from_the_prefix_cache(graph, alone):
    pool = CacheManager(64)
    _, cold = generate(graph, PROMPTS, pool=pool)
    logits, warm = generate(graph, PROMPTS, pool=pool)

    assert warm <= cold - 3 * 16
    assert logits == alone


def test_after_preemption(graph, alone):
    prompts = PROMPTS[2:]  # they share nothing, so only preemption makes a token count twice
    logits, computed = generate(graph, prompts, blocks=6)

    assert computed > sum(len(prompt) + ANSWER_TOKENS - 1 for prompt in prompts)
    assert logits == alone[2:]


@pytest.mark.parametrize("threads", [1, 5])
def test_with_another_thread_count(model, alone, threads):
    assert generate(graph_of(model, threads), PROMPTS)[0] == alone


def test_a_nan_spoils_neither_neighbours_nor_later_owners_of_its_block():
    model = tiny_model()
    model.model.embed_tokens.weight[9] = torch.nan
    graph = tuned(model)
    good, bad = Chunk([5, 6, 7], 0, [0], True), Chunk([9] * 16, 0, [1], True)
    expected = graph.forward([good]).copy()

    together = graph.forward([bad, good]).copy()
    in_its_block = graph.forward([Chunk(good.token_ids, 0, bad.blocks, True)])

    assert np.isnan(together[0]).all()
    assert together[1].tobytes() == in_its_block.tobytes() == expected.tobytes()
