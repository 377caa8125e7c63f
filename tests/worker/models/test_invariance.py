"""Logits are equal bit for bit, however the scheduler happens to compute them."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.cluster import SMOLLM
from harness.models.checkpoints import tiny_model, tuned
from tokenloom_worker.batch import Chunk
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.outputs import Sampled
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.engine.steps.record import record_step
from tokenloom_worker.kernels.formats import WeightFormat

RNG = np.random.default_rng(0)
SHARED = RNG.integers(5, 250, 35).tolist()
PROMPTS = [SHARED + RNG.integers(5, 250, n).tolist() for n in (1, 9, 26)] + [[7], [8] * 16]
ANSWER_TOKENS = 18
ALTERNATING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {
    "max_position_embeddings": 256,
    "original_max_position_embeddings": 48,  # two answers cross it, and one prompt is beyond it
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 5, "long_factor": [3] * 5},
}
MODELS = {
    "smollm": lambda: AutoModelForCausalLM.from_pretrained(SMOLLM).requires_grad_(False),
    "window": lambda: tiny_model("mistral", torch.float16, sliding_window=21),
    "qk norm": lambda: tiny_model("qwen3", num_key_value_heads=6),
    "int8": lambda: tiny_model(hidden_size=150),
    "gemma2": lambda: tiny_model("gemma2", **ALTERNATING),
    "gemma3_text": lambda: tiny_model("gemma3_text", **ALTERNATING),
    "shared keys": lambda: tiny_model("gemma4_text"),
    "experts": lambda: tiny_model("qwen3_moe"),
    "sinks": lambda: tiny_model("gpt_oss"),
    "hybrid": lambda: tiny_model("qwen3_5_text"),
    "hybrid with experts": lambda: tiny_model("qwen3_5_moe_text"),
    "indexer": lambda: tiny_model("qwen4_text"),
    "longrope": lambda: tiny_model("phi3", **LONG_ROPE),
}


class Greedy:
    """A step's readout, which also keeps the logits from which each token came."""

    states = ()

    def __init__(self, rows, logits):
        self.rows, self.logits = rows, logits

    def token(self, row, sequence):
        self.logits[sequence].append(self.rows[row].tobytes())
        return Sampled(int(self.rows[row].argmax()))


class Oracle:
    """A drafter that knows the answer, and errs at every seventh position."""

    def __init__(self, prompt, logits):
        right = prompt + [int(np.frombuffer(row, np.float32).argmax()) for row in logits]
        self.guesses = [token if at % 7 else abs(token - 1) for at, token in enumerate(right)]

    def draft(self, token_ids, most, min_acceptance):
        return self.guesses[len(token_ids) :][:most]


def cache_of(graph, blocks=64):
    graph.allocate_cache(blocks, blocks, slots=32)
    return CacheManager.of(graph.cache.spec, blocks, blocks, slots=32)


def generate(graph, prompts, *, cache=None, max_running=8, step_tokens=200, known=()):
    """The bytes of each prompt's logits, and the chunks that were computed to get them all.

    With `known`, which is such a result, the sequences speculate.
    """
    limits = max_running, step_tokens, 8 if known else 0
    scheduler = Scheduler(cache or cache_of(graph), StepCostModel(64), *limits)
    logits = {Sequence(p, SamplingParams(max_tokens=ANSWER_TOKENS), credit=99): [] for p in prompts}
    for index, sequence in enumerate(logits):
        sequence.drafter = Oracle(prompts[index], known[index]) if known else None
        scheduler.add(sequence)
    computed = []
    while plan := scheduler.schedule():
        chunks = [chunk for _, chunk in plan]
        record_step(scheduler, plan, Greedy(graph.forward(chunks), logits))
        computed += chunks
    return list(logits.values()), computed


def tokens_in(chunks):
    return sum(len(chunk.token_ids) for chunk in chunks)


SLOW = {"shared keys", "sinks", "hybrid with experts", "indexer"}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in MODELS],
)
def model(request):
    model = MODELS[request.param]()
    model.packed_as = WeightFormat.INT8 if request.param == "int8" else None
    return model


def graph_of(model, threads=2):
    return tuned(model, threads, format_of=model.packed_as)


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
    cache = cache_of(graph)
    _, cold = generate(graph, PROMPTS, cache=cache)
    logits, warm = generate(graph, PROMPTS, cache=cache)

    assert tokens_in(warm) <= tokens_in(cold) - 3 * 16
    assert logits == alone


def test_after_preemption(graph, alone):
    prompts = PROMPTS[2:]  # they share nothing, so only preemption makes a token count twice
    logits, computed = generate(graph, prompts, cache=cache_of(graph, blocks=5))

    assert tokens_in(computed) > sum(len(prompt) + ANSWER_TOKENS - 1 for prompt in prompts)
    assert logits == alone[2:]


def test_with_speculation_and_then_from_what_that_has_cached(graph, alone):
    cache = cache_of(graph)
    logits, computed = generate(graph, PROMPTS, cache=cache, known=alone)
    assert len(computed) < len(PROMPTS) * ANSWER_TOKENS / 2
    assert logits == alone

    answer = [int(np.frombuffer(row, np.float32).argmax()) for row in alone[2]]
    (logits,), computed = generate(graph, [PROMPTS[2] + answer[:10]], cache=cache)

    assert computed[0].start == 64  # a block that ended inside a draft
    assert logits[:8] == alone[2][10:]


def test_in_no_more_window_blocks_than_one_window_needs():
    graph, prompt = tuned(MODELS["gemma3_text"]()), RNG.integers(5, 250, 150).tolist()
    (expected,), _ = generate(graph, [prompt])
    graph.allocate_cache(11, 3)

    logits, _ = generate(graph, [prompt], cache=CacheManager.of(graph.cache.spec, 11, 3, 0))

    assert logits == [expected]


def test_an_answer_that_outgrows_the_short_rotations_follows_transformers():
    model, ids = MODELS["longrope"](), list(PROMPTS[1])
    (logits,), _ = generate(tuned(model), [ids])

    for row in (np.frombuffer(row, np.float32) for row in logits):
        expected = model(torch.tensor([ids]), use_cache=False).logits[0, -1].detach().numpy()
        np.testing.assert_allclose(row[: len(expected)], expected, atol=2e-4)
        ids.append(int(row.argmax()))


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
