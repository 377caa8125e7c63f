"""Drafts and the size of chunks change how many steps an answer takes, and nothing else."""

import pytest

from harness.cluster import SMOLLM
from harness.engine import all_outputs, configured
from harness.models.checkpoints import served
from tokenloom_worker.batch import Chunk
from tokenloom_worker.engine.drafts import Drafter
from tokenloom_worker.engine.outputs import Sampled
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.engine.steps.record import record_step
from tokenloom_worker.runtimes.native.runtime import runner_for, scheduler_for

SENTENCE = "The keeper climbed the tower at dusk and lit the lamp for the boats. "


@pytest.fixture(scope="module")
def model():
    return served(SMOLLM, max_model_len=256, kv_cache_gb=0.1)


def answer(model, params, min_acceptance, credit=99, **options):
    """Its outputs, and the number of steps. Costs are given, so that no clock decides."""
    scheduler = scheduler_for(configured(model, max_running=1, step_tokens=64))
    scheduler.cost_model.min_acceptance = lambda position: min_acceptance
    sequence = Sequence(
        model.tokenizer.encode_prompt(SENTENCE * 3 + "The keeper climbed"),
        params,
        credit=credit,
        **options,
    )
    scheduler.add(sequence)
    outputs, steps, runner = [], 0, runner_for(model)
    while plan := scheduler.schedule():
        readout, _ = runner.run(plan)
        outputs += [o for _, o in record_step(scheduler, plan, readout)]
        steps += 1
    assert scheduler.cache.used == 0
    return outputs, steps


@pytest.mark.parametrize(
    "params",
    [
        SamplingParams(max_tokens=30),
        SamplingParams(max_tokens=30, temperature=0.8, top_p=0.9, seed=3, frequency_penalty=0.2),
        SamplingParams(max_tokens=30, ending_ids=frozenset([30]), min_tokens=16),  # a full stop
    ],
    ids=["greedy", "sampled", "ends within a draft"],
)
def test_tokens_and_logprobs_are_the_same_in_fewer_steps(model, params):
    plain, plain_steps = answer(configured(model, draft_tokens=0), params, 0, top_logprobs=2)
    drafted, steps = answer(model, params, 0, top_logprobs=2)

    assert drafted == plain
    assert steps < plain_steps == len(plain)


def test_a_draft_never_overspends_credit(model):
    outputs, steps = answer(model, SamplingParams(max_tokens=30), 0, credit=5)

    assert (len(outputs), steps) == (5, 2)


def test_the_engine_drafts_for_sequences_that_preempt_each_other(model):
    def run(model):
        prompts = [model.tokenizer.encode_prompt(word + SENTENCE * 2) for word in ("A", "So")]
        sequences = [
            Sequence(prompt, SamplingParams(max_tokens=24), credit=99) for prompt in prompts
        ]
        outputs = all_outputs(model, sequences, blocks=6)
        return [[o.token_id for o in own if isinstance(o, Sampled)] for own in outputs]

    assert run(model) == run(configured(model, draft_tokens=0))


def test_the_longest_match_is_continued_and_a_loop_goes_round():
    assert Drafter(ids := [1, 2, 3, 7, 8, 9, 3, 5, 1, 2, 3]).draft(ids, 2, 0) == [7, 8]
    assert Drafter(ids := [0, 4, 5, 4, 5]).draft(ids, 5, 0) == [4, 5, 4, 5, 4]
    assert Drafter(ids := [1, 2, 3]).draft(ids, 5, 0) == []


def test_drafts_grow_with_right_guesses_and_stop_after_wrong_ones():
    def draft_after(more):
        drafter = Drafter(ids := list(range(100, 200)))
        return drafter.draft(ids + more, 8, 0.3)

    assert draft_after(list(range(100, 160))) == list(range(160, 168))
    assert draft_after([100, 101, 102]) == [103]
    assert draft_after([n for k in range(30) for n in (100, 101, 102, k)] + [100, 101, 102]) == []


def decoding(streams):
    return [Chunk([1], 0, [0], True)] * streams


def observed(streams, decode_seconds):
    cost_model = StepCostModel(hidden_size=10**6)
    cost_model.observe([Chunk([1] * 100, 0, [0], True)], 1, 0.1)
    cost_model.observe(decoding(streams), streams, decode_seconds)
    return cost_model


def test_drafts_must_be_likelier_in_a_batch_than_alone():
    assert observed(1, 0.01).min_acceptance(0) < 0.2
    assert observed(32, 0.04).min_acceptance(0) > 1


def test_prompts_get_the_time_that_decoding_leaves_and_at_least_half():
    assert observed(10, 0.02).prompt_work(decoding(10)) == pytest.approx(140, abs=1)
    assert observed(10, 0.5).prompt_work(decoding(10)) > 500
    assert observed(10, 0.02).prompt_work([]) == float("inf")
