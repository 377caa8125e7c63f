from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine.scheduler_bench import Bench, next_token
from tokenloom_worker.batch import BLOCK_TOKENS, Chunk
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.fairness import Owner

ADD = st.tuples(
    st.just("add"),
    st.builds(
        lambda n, tail: [1] * n + tail, st.integers(1, 40), st.lists(st.integers(0, 1), max_size=20)
    ),
    st.integers(1, 35),
    st.integers(0, 40),
    st.integers(-1, 1),
    st.builds(Owner, st.sampled_from("abc"), st.sampled_from("12")),
)
OTHER = st.tuples(st.sampled_from(["step", "step", "cancel", "grant"]), st.integers(0, 20))


@settings(max_examples=200)
@given(
    st.lists(ADD | OTHER, max_size=40), st.integers(6, 14), st.integers(1, 5), st.integers(6, 50)
)
def test_nothing_leaks_and_every_sequence_gets_its_own_tokens(actions, blocks, running, budget):
    bench, sequences = Bench(blocks, running, budget), []
    for name, *arguments in actions:
        if name == "add":
            prompt, max_tokens, credit, priority, owner = arguments
            sequences.append(bench.add(prompt, max_tokens, credit, priority=priority, owner=owner))
        elif name == "step":
            for _ in range(arguments[0]):
                bench.step()
        elif sequences and name == "cancel":
            bench.scheduler.remove(sequences.pop(arguments[0] % len(sequences)))
        elif sequences:
            bench.grant(sequences[arguments[0] % len(sequences)], arguments[0])
    for sequence in sequences:
        bench.grant(sequence, 100)
    bench.finish()

    assert bench.scheduler.cache.used == 0 and not bench.scheduler.paused
    for sequence in sequences:
        expected = list(sequence.token_ids[: sequence.prompt_tokens])
        for _ in range(sequence.params.max_tokens):
            expected.append(next_token(expected))
        assert list(sequence.token_ids) == expected


@settings(max_examples=40)
@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 4), st.integers(5, 30))
def test_an_endless_queue_of_small_requests_starves_no_big_one(prompt, small, running, budget):
    bench = Bench(blocks=6, max_running=running, step_tokens=budget)
    for n in range(4):
        bench.add([n] * small, max_tokens=small)
    big = bench.add([9] * prompt, max_tokens=6 * BLOCK_TOKENS - prompt)

    for n in range(400):
        bench.add([n] * small, max_tokens=small)
        bench.step()

    assert big.generated == big.params.max_tokens


def test_a_long_prompt_is_chunked_around_running_streams():
    bench = Bench()
    stream = bench.add([1], max_tokens=20)
    bench.step()
    long = bench.add([2] * 100)

    assert [bench.step() for _ in range(3)] == [{stream: 1, long: n} for n in (39, 39, 22)]


def test_a_sequence_without_credit_holds_no_blocks_and_wakes_from_the_cache():
    bench = Bench()
    sequence = bench.add([1] * 33, credit=2)
    bench.finish()
    assert (sequence.generated, bench.scheduler.cache.used) == (2, 0)

    bench.grant(sequence, 1)

    assert bench.step() == {sequence: 3}


def test_a_lower_priority_number_takes_the_place_of_a_higher_one():
    bench = Bench(max_running=1)
    background = bench.add([1], priority=5)
    bench.step()
    same, urgent = bench.add([2], priority=5), bench.add([3], max_tokens=1, priority=0)

    assert [list(bench.step()) for _ in range(2)] == [[urgent], [background]]
    assert same.generated == 0


def test_only_equal_salts_share_blocks():
    bench = Bench()
    bench.add([1] * 40, cache_salt="a")
    bench.finish()

    assert [bench.add([1] * 40, cache_salt=salt).cached for salt in ("a", "b", "")] == [32, 0, 0]


def test_choices_of_one_prompt_share_its_prefill():
    bench, computed = Bench(), 0
    choices = [bench.add(list(range(100)), max_tokens=1) for _ in range(4)]

    while bench.scheduler.has_work:
        computed += sum(bench.step().values())

    assert computed == 100 + 3 * (100 % BLOCK_TOKENS)
    assert [choice.generated for choice in choices] == [1] * 4


def test_chunks_shrink_on_a_slow_machine_and_late_in_a_prompt_but_only_beside_a_stream():
    bench = Bench()
    bench.scheduler.cost_model.observe([Chunk([1] * 40, 0, [0], True)], 0, 0.25)
    stream, long = bench.add([1], max_tokens=30), bench.add([2] * 900)

    sizes = [bench.step()[long] for _ in range(31)]

    assert stream.generated == 30
    assert sizes[0] == 24 and sizes[:30] == sorted(sizes[:30], reverse=True) and sizes[29] < 12
    assert sizes[30] == 40


def test_a_slow_model_that_starts_into_a_backlog_still_reads_prompts_in_long_chunks():
    bench, sizes = Bench(blocks=400, max_running=8, step_tokens=136), []
    bench.scheduler.cost_model = StepCostModel(hidden_size=10**6)  # every position costs the same
    for n in range(8):
        bench.add([n] * 300, max_tokens=64)

    while step := bench.step():
        chunks = [Chunk([1] * count, 0, [0], True) for count in step.values()]
        bench.scheduler.cost_model.observe(chunks, len(chunks), 0.3 + 0.004 * sum(step.values()))
        sizes += [count for count in step.values() if count > 1]

    assert sum(sizes) / len(sizes) > 25


def test_decoding_is_timed_again_once_the_batch_has_doubled():
    costs, token, prompt = (
        StepCostModel(640),
        Chunk([1], 9, [0], True),
        Chunk([1] * 9, 0, [1], False),
    )
    costs.observe([token] * 3, 3, 0.07)

    costs.observe([*[token] * 6, prompt], 6, 0.15)
    assert not costs.needs_a_decode_step
    costs.observe([*[token] * 7, prompt], 7, 0.15)
    assert costs.needs_a_decode_step
