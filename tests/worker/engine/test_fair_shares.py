"""No caller's sequences stop another's, whatever they are and however many."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine.scheduler_bench import Bench, next_token
from tokenloom_worker.engine.outputs import Sampled
from tokenloom_worker.engine.shares.slots import PATIENCE_STEPS, TURN_TOKENS
from tokenloom_worker.engine.steps.record import record_step
from tokenloom_worker.fairness import Owner

GREEDY, POLITE = Owner("greedy", "1"), Owner("polite", "1")


def roomy(max_running=8):
    return Bench(blocks=4096, max_running=max_running, step_tokens=max_running + 32)


def endless(bench, owner, count=1, prompt=(1, 2), **options):
    return [bench.add(prompt, 10**4, 10**4, owner=owner, **options) for _ in range(count)]


def run(bench, steps):
    computed = Counter()
    for _ in range(steps):
        computed.update(bench.step())
    return computed


def slots(bench, part="caller"):
    return Counter(getattr(sequence.owner, part) for sequence in bench.scheduler.running)


@pytest.mark.parametrize("priority", [0, -(10**9)])
def test_a_request_that_wants_every_slot_stops_no_stream_and_delays_no_newcomer(priority):
    bench = roomy()
    (stream,) = endless(bench, POLITE)
    bench.step()
    endless(bench, GREEDY, 128, priority=priority)
    run(bench, 99)
    small = bench.add([3, 4], max_tokens=4, owner=Owner("small", "1"))

    run(bench, 4)

    assert (stream.generated, small.generated) == (104, 4)


def test_callers_get_equal_slots_and_so_do_the_requests_of_one():
    bench = roomy(12)
    endless(bench, Owner("a", "1"), 40)
    run(bench, 3)
    for request in "234":
        endless(bench, Owner("b", request), 20)

    run(bench, 3)

    assert slots(bench, "request") == {"1": 6, "2": 2, "3": 2, "4": 2}


def test_an_urgent_caller_gets_all_but_one_slot_of_each_other():
    bench = roomy()
    for caller in "ab":
        endless(bench, Owner(caller, "1"), 8, priority=5)
    run(bench, 3)
    endless(bench, GREEDY, 20)

    run(bench, 3)

    assert slots(bench) == {"greedy": 6, "a": 1, "b": 1}


def test_more_callers_than_slots_take_turns_that_compute_nothing_twice():
    bench = roomy(4)
    sequences = [s for caller in "abcdefgh" for s in endless(bench, Owner(caller, "1"))]

    computed = run(bench, 600)

    generated = [sequence.generated for sequence in sequences]
    assert sum(generated) == 4 * 600 and max(generated) - min(generated) <= 2 * TURN_TOKENS
    assert all(computed[s] == len(s.token_ids) - 1 for s in sequences)


def test_in_a_tight_cache_started_streams_finish_before_new_ones_begin():
    bench = Bench(blocks=12, max_running=2)
    sequences = [bench.add([n] * 30, 60, owner=Owner(str(n))) for n in range(4)]

    run(bench, 59)

    assert [sequence.generated > 0 for sequence in sequences] == [True, True, False, False]


def test_a_resume_goes_before_those_that_wait():
    bench = roomy(1)
    bench.add([1], max_tokens=1, owner=Owner("a"))
    resumed = bench.add([2], owner=Owner("b"), generated=[1])

    assert list(bench.step()) == [resumed]


@pytest.mark.parametrize("priority", [0, -5])
def test_a_short_prompt_is_read_at_once_beside_a_backlog(priority):
    bench = roomy()
    for n in range(30):
        bench.add([n] * 2000, owner=Owner("greedy", str(n)), priority=priority)
    run(bench, 10)
    small = bench.add([99] * 30, owner=POLITE)

    assert bench.step() == {small: 30} and small.generated == 1


def test_long_prompts_are_read_in_equal_shares_by_caller():
    bench = roomy()
    bench.scheduler.cost_model.weight = lambda position: 1
    many = [bench.add([n] * 3000, owner=Owner("greedy", str(n))) for n in range(3)]
    one = bench.add([9] * 3000, owner=POLITE)

    computed = run(bench, 60)

    assert computed[one] == 1200 and [computed[sequence] for sequence in many] == [400] * 3


def test_an_endless_flow_of_short_prompts_starves_no_long_one():
    bench = roomy()
    bench.scheduler.cost_model.weight = lambda position: 1
    long = bench.add([9] * 1000, 1, owner=POLITE)

    for n in range(300):
        bench.add([n % 7 + 10, n] * 20, 1, owner=Owner(str(n)))
        bench.step()

    assert long.generated == 1


def test_a_prompt_that_fills_the_cache_lets_others_in_and_still_finishes():
    bench = Bench(blocks=32)
    giant = bench.add([1] * 490, max_tokens=20, owner=GREEDY)
    bench.step()

    for n in range(PATIENCE_STEPS + 100):
        small = bench.add([2, n] * 10, max_tokens=2, owner=Owner(str(n)))
        bench.step()
        assert small.generated or n > 100

    assert giant.generated == 20


def test_a_prompt_that_never_fits_beside_a_stream_shuts_no_newcomer_out():
    bench = Bench(blocks=128)
    bench.add([1] * 40, 1500, 1500, owner=POLITE)
    bench.step()
    bench.add([2] * 2030, owner=GREEDY)
    run(bench, PATIENCE_STEPS + 9)
    small = bench.add([3] * 10, owner=Owner("small"))

    assert small in bench.step()


def test_a_callers_wait_for_most_of_the_cache_holds_no_other_caller_up():
    bench = Bench(blocks=64)
    endless(bench, POLITE), endless(bench, GREEDY, prompt=[1] * 520)
    run(bench, 20)
    bench.add([2] * 500, owner=Owner("greedy", "2"))
    second = bench.add([3] * 10, owner=Owner("polite", "2"))

    assert second in bench.step()


def test_many_requests_that_await_one_prefix_hold_no_other_up():
    bench = roomy()
    for n in range(30):
        bench.add([1] * 2000 + [n], owner=Owner(str(n)))
    small = bench.add([3] * 10, owner=POLITE)

    assert small in bench.step() and len(bench.scheduler.running) == 2


def test_long_contexts_and_slow_grammars_take_turns_beside_another_stream():
    bench = roomy()
    long = endless(bench, GREEDY, 7, prompt=[1] * 2500)
    run(bench, 200)
    slow = endless(bench, Owner("slow", "1"), 3)
    (stream,) = endless(bench, POLITE)
    run(bench, 2)
    for sequence in slow:
        sequence.sampling_seconds = 0.02

    computed = run(bench, 30)

    assert computed[stream] == 30 and [computed[sequence] for sequence in slow] == [10] * 3
    assert sum(computed[sequence] for sequence in long) == 30


def test_choices_whose_grammar_turns_slow_together_wait_for_later_steps():
    class SlowReadout:
        states = ()

        def token(self, row, sequence):
            sequence.sampling_seconds = 0.1 * bool(sequence.guide)
            return Sampled(1)

    class Guide:
        def advance(self, token_id):
            pass

    bench = roomy()
    slow, (stream,) = endless(bench, GREEDY, 7, guide=Guide()), endless(bench, POLITE)

    record_step(bench.scheduler, bench.scheduler.schedule(), SlowReadout())

    assert (sum(sequence.generated for sequence in slow), stream.generated) == (2, 1)
    assert len(bench.scheduler.waiting) == 5


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(1, 200), st.integers(1, 150), st.integers(-1, 1), st.integers(0, 5)),
        max_size=14,
    ),
    st.sampled_from([22, 40, 400]),
    st.integers(1, 4),
)
def test_turns_and_preemption_change_no_token(asks, blocks, max_running):
    bench, sequences = Bench(blocks, max_running), []
    for length, most, priority, who in asks:
        owner = Owner(str(who // 2), str(who))
        sequences.append(bench.add([who % 3] * length, most, priority=priority, owner=owner))
        run(bench, 5)

    bench.finish()

    for sequence in sequences:
        assert sequence.generated == sequence.params.max_tokens
        for end in range(sequence.prompt_tokens, len(sequence.token_ids)):
            assert sequence.token_ids[end] == next_token(sequence.token_ids[:end])
