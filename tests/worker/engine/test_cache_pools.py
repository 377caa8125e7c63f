"""Windows, recurrent states and long rotations, over a cache that checks every read."""

import random

import numpy as np
import pytest

from harness.checked_cache import LEAST_STATE_VALUES, cache_spec
from tests.support.engine.cache_rig import Rig, next_token, text
from tokenloom_worker.batch import BLOCK_TOKENS, blocks_for
from tokenloom_worker.engine.outputs import Read, Scored
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.fairness import Owner
from tokenloom_worker.kv_cache import Pool

WINDOWED, ONLY_WINDOWS = cache_spec(window=40), cache_spec(full=False, window=40)
HYBRID = cache_spec(state_values=LEAST_STATE_VALUES)
REUSING = pytest.mark.parametrize(
    "spec", [WINDOWED, ONLY_WINDOWS, HYBRID], ids=["windowed", "only windows", "hybrid"]
)


def random_rig(rng):
    window = rng.choice([None, 1, 16, 17, 40, 500])
    spec = cache_spec(
        full=rng.random() < 0.7,
        window=window,
        state_values=rng.choice([0, LEAST_STATE_VALUES]),
        long_after=rng.choice([None, None, 48, 70]),
    )
    running, least_windows = rng.choice([1, 2, 5]), min(12, blocks_for((window or 1) - 1) + 1)
    return Rig(
        spec,
        blocks=rng.choice([12, 20, 99]),
        windows=least_windows + rng.choice([0, 1, 5, 40]),
        slots=2 * running + rng.choice([0, 1, 9]),
        running=running,
        step=rng.choice([9, 40, 100]),
        drafts=rng.choice([0, 3, 8]),
    )


def add_at_random(rig, rng):
    earlier = rng.choice([text(0, 100), *(list(s.token_ids) for s in rig.outputs)])
    prompt = earlier[: rng.randrange(110)] + text(rng.random(), rng.randint(1, 20))
    kind = rng.choice(["answer"] * 4 + ["read", "score", "embed"])
    sequence = Sequence(
        prompt,
        SamplingParams(max_tokens=0 if kind in ("read", "embed") else rng.randint(1, 60)),
        credit=rng.choice([1, 7, 999]),
        owner=Owner(caller := rng.choice("abc"), caller + rng.choice("12")),
        priority=rng.randint(-1, 1),
        first_unscored=rng.randrange(len(prompt)) if kind == "score" else None,
    )
    sequence.state_sum = np.zeros(1) if kind == "embed" else None
    sequence.to_score = len(sequence.unscored)
    rig.outputs[sequence] = []
    rig.scheduler.add(sequence)


def meddle(rig, rng):
    sequence = rng.choice(list(rig.outputs))
    match rng.choice(["add", "add", "grant", "hold", "cancel", "steps", "steps"]):
        case "add":
            add_at_random(rig, rng)
        case "grant":
            rig.grant(sequence, rng.randint(1, 20))
        case "hold":
            sequence.held = not sequence.held
            rig.scheduler.refresh(sequence)
        case "cancel" if len(rig.outputs) > 1:
            rig.scheduler.remove(sequence)
            del rig.outputs[sequence]
        case "steps":
            for _ in range(rng.randint(1, 15)):
                rig.step(lost=lambda: rng.random() < 0.03)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 180), marks=pytest.mark.slow)])
def test_whatever_happens_every_read_is_right_and_every_sequence_finishes(seeds):
    for seed in seeds:
        print("seed", seed)
        rig = random_rig(rng := random.Random(seed))
        add_at_random(rig, rng)
        for _ in range(30):
            meddle(rig, rng)
        for sequence in rig.outputs:
            sequence.held = False
            rig.grant(sequence, 999)
        rig.finish()

        for sequence, outputs in rig.outputs.items():
            expected = list(sequence.token_ids[: sequence.prompt_tokens])
            for _ in range(sequence.params.max_tokens):
                expected.append(next_token(expected))
            assert list(sequence.token_ids) == expected
            assert sum(len(o.scores) for o in outputs if isinstance(o, Scored)) == sequence.to_score
            assert outputs[-1] == Read() or outputs[-1].ending
            assert sequence.state_sum is None or sequence.state_sum == len(expected)


@REUSING
@pytest.mark.parametrize("drafts", [0, 4])
def test_the_next_turn_starts_after_the_answer_or_else_near_the_prompts_end(spec, drafts):
    rig = Rig(spec, drafts=drafts)
    first = rig.add(prompt := text(1, 98), max_tokens=206)
    rig.finish()

    assert rig.add([*first.token_ids, *text(2, 20)]).cached == 288
    assert rig.add([*prompt, *text(2, 20)]).cached == 96
    assert rig.add([*prompt[:-4], *text(2, 20)]).cached == 80


@REUSING
def test_requests_that_arrive_together_read_their_system_prompt_once(spec):
    rig = Rig(spec, slots=64, running=16)
    for n in range(16):
        rig.add(text(0, 320) + text(n + 1, 50), max_tokens=1, owner=Owner("a", str(n)))

    assert rig.finish() == 320 + 16 * 50


@REUSING
def test_choices_share_their_prompt(spec):
    rig = Rig(spec)
    for _ in range(4):
        rig.add(text(0, 100), max_tokens=1)

    assert rig.finish() == 100 + 3 * 4


def test_a_state_is_saved_where_two_prompts_have_parted():
    rig, cached = Rig(HYBRID), []
    for n in range(3):
        cached.append(rig.add(text(0, 320) + text(n + 1, 50)).cached)
        rig.finish()

    assert cached == [0, 0, 320]


@REUSING
@pytest.mark.parametrize("is_paused", [False, True], ids=["next turn", "paused"])
def test_nobody_waits_for_a_reader_of_what_is_cached_for_it(spec, is_paused):
    """The reader parts from the chat where no window or state is left, and starts from nothing."""
    rig = Rig(spec, windows=20)
    chat = rig.add(text(0, 320) + text(1, 500), max_tokens=9, credit=1 if is_paused else 9)
    rig.finish()
    reader = rig.add(text(0, 320) + text(2, 50), owner=Owner("other", ""))
    rig.step()
    if is_paused:
        rig.grant(chat, 1)
    else:
        chat = rig.add([*chat.token_ids, 7])

    assert reader.cached == 0 and chat in dict(rig.step())


def test_states_are_saved_along_a_long_prompt():
    rig = Rig(HYBRID, step=500)
    rig.add(text(0, 3000))
    rig.finish()

    assert rig.add(text(0, 2500) + text(1, 9)).cached == 2048


@REUSING
@pytest.mark.parametrize("drafts", [0, 4])
def test_a_pause_costs_little_more_than_a_block(spec, drafts):
    rig = Rig(spec, windows=6, slots=2, running=1, drafts=drafts)
    sequence = rig.add(text(0, 50), max_tokens=300, credit=23)
    while sequence.generated < 250:
        rig.finish()
        rig.grant(sequence, 23)

        assert len(sequence.token_ids) - rig.step()[0][1].start <= BLOCK_TOKENS + 1 + drafts


@REUSING
def test_equal_claims_take_turns_and_lose_no_work(spec):
    rig = Rig(spec, running=2)
    sequences = [rig.add(text(n, 16), max_tokens=200) for n in range(4)]
    for _ in range(150):
        rig.step()

    assert min(sequence.generated for sequence in sequences) >= 32
    rig.finish()
    assert rig.computed == 4 * (16 + 199)


def test_a_caller_without_a_place_gets_the_windows_of_a_caller_with_many():
    rig = Rig(WINDOWED, windows=12, running=8)
    for n in range(3):
        rig.add(text(n, 70), max_tokens=99, owner=Owner("greedy", str(n)))
    for _ in range(10):
        rig.step()
    newcomer = rig.add(text(9, 70), owner=Owner("other", ""))

    assert newcomer in dict(rig.step())


@REUSING
@pytest.mark.parametrize("caller", ["small", "big"])
def test_an_endless_queue_of_small_requests_starves_no_big_one(spec, caller):
    rig = Rig(spec, blocks=12, windows=5, slots=6, running=3)
    big = None
    for n in range(2500):
        if len(rig.scheduler.waiting) < 3:
            rig.add(text(n, 9), max_tokens=9, owner=Owner("small", str(n)))
        if n == 5:
            big = rig.add(text(-1, 100), max_tokens=20, owner=Owner(caller, ""))
        if big and big.generated == 20:
            break
        rig.step()

    assert big.generated == 20


@pytest.mark.parametrize("spec", [WINDOWED, ONLY_WINDOWS])
def test_a_long_prompt_needs_window_blocks_for_one_step(spec):
    rig = Rig(spec, windows=4 + 3, step=48)
    rig.add(text(0, 48 * 10))

    assert [len(rig.step()[0][1].token_ids) for _ in range(10)] == [48] * 10


@REUSING
def test_a_long_answer_touches_little_memory_and_leaves_the_prompt_cached(spec):
    rig = Rig(spec, windows=40)
    rig.add(text(0, 100), max_tokens=1000)
    rig.finish()

    assert len(rig.touched[Pool.WINDOW]) <= 7 + 4 + 40 // 8 + 1
    assert len(rig.touched[Pool.STATE]) <= 4
    assert rig.add(text(0, 100)).cached == 96


def test_a_sequence_that_becomes_long_is_computed_again_and_shares_only_with_long_ones():
    rig = Rig(cache_spec(long_after=64), drafts=4)
    rig.add(text(0, 40), max_tokens=25)  # the last token is never read
    rig.finish()
    assert [rig.add(text(0, 40) + text(1, n), 0).cached for n in (24, 25)] == [32, 0]

    rig = Rig(cache_spec(long_after=64))
    rig.add(text(0, 40), max_tokens=26)
    assert rig.finish() == 64 + 65
    assert rig.add(text(0, 40) + text(1, 25)).cached == 32
