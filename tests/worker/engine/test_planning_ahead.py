"""The engine's loop around a device that is a step behind the scheduler."""

import random
import zlib
from array import array
from collections import defaultdict
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom_worker.batch import BLOCK_TOKENS, PENDING, Chunk, DeviceLostError
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.loop import Engine
from tokenloom_worker.engine.outputs import Changed, Sampled
from tokenloom_worker.engine.sampling.readout import with_rows
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.engine.steps import overlapped
from tokenloom_worker.engine.steps.record import record_step
from tokenloom_worker.fairness import Owner


def next_token(history, seed):
    """Mostly a cycle, so that drafts are often right."""
    noise = zlib.crc32(array("i", history), seed) % 40
    return noise if noise < 6 else (history[-1] + 1) % 3


class Queue:
    """Does each half of a step when it is queued, as a GPU would in time."""

    states = ()

    def __init__(self, on_launch=lambda: None):
        self.cache, self.pending, self.on_launch = {}, {}, on_launch

    def launch(self, plan):
        self.on_launch()
        self.histories = []
        for sequence, chunk in plan:
            slots = [(chunk.blocks[n // BLOCK_TOKENS], n % BLOCK_TOKENS) for n in range(chunk.end)]
            tokens = [self.pending[sequence] if t == PENDING else t for t in chunk.token_ids]
            self.cache.update(zip(slots[chunk.start :], tokens, strict=True))
            history = [self.cache[slot] for slot in slots]
            self.histories += [history[: chunk.end - n] for n in range(chunk.logit_rows)][::-1]

    def read_out(self, plan):
        live = [(s, rows) for s, chunk, rows in with_rows(plan) if s.still_wants(chunk) and rows]
        self.tokens = {
            r: next_token(self.histories[r], s.params.seed) for s, rs in live for r in rs
        }
        self.pending = {sequence: self.tokens[rows[0]] for sequence, rows in live}
        return self

    def token(self, row, sequence):
        return Sampled(self.tokens[row])


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 40), st.integers(0, 9)), max_size=6),
    st.lists(st.integers(0, 30), max_size=30),
    st.integers(6, 12),
    st.sampled_from([0, 4]),
)
def test_tokens_are_exact_through_ends_pauses_updates_and_preemption(asks, actions, blocks, drafts):
    scheduler = Scheduler(CacheManager(blocks), StepCostModel(64), 4, 24, drafts, plans_ahead=True)
    scheduler.cost_model.min_acceptance = lambda position: 0
    scheduler.cost_model.stall_tokens = lambda: 0
    events, ending = SimpleQueue(), frozenset([5])
    sequences = [
        Sequence(
            [n % 3 for n in range(prompt)],
            SamplingParams(max_tokens=most, ending_ids=ending),
            credit=c,
        )
        for prompt, most, c in asks
    ]
    seeds = {sequence: [0] for sequence in sequences}

    def meddle():
        if actions and (action := actions.pop()) < 2 * len(sequences):
            sequence = sequences[action // 2]
            seeds[sequence].append(action)
            params = SamplingParams(
                max_tokens=sequence.params.max_tokens, ending_ids=ending, seed=action
            )
            engine.change(sequence, params, held=False)

    engine = Engine(Queue(meddle), scheduler, events.put, events.put)
    histories = {sequence: list(sequence.token_ids) for sequence in sequences}
    for sequence in sequences:
        engine.add(sequence)
        engine.grant(sequence, 1)
    while histories:
        outputs = events.get(timeout=30)
        assert isinstance(outputs, list), outputs
        for sequence, output in outputs:
            if isinstance(output, Changed):
                seeds[sequence].pop(0)
            elif isinstance(output, Sampled):
                history = histories[sequence]
                history.append(next_token(history, seeds[sequence][0]))
                assert output.token_id == history[-1]
                engine.grant(sequence, 1)
                full = len(history) - sequence.prompt_tokens == sequence.params.max_tokens
                assert bool(output.ending) == (history[-1] == 5 or full)
                if output.ending:
                    del histories[sequence]

    assert engine.thread.submit(lambda: scheduler.cache.used).result(30) == 0
    engine.thread.stop()


def vie_for_a_tight_cache(rng):
    """Drives the scheduler as the engine does, until all have finished or none gains a token."""
    blocks, shares_prefixes = rng.choice([8, 16, 40]), rng.random() < 0.7
    limits = rng.choice([1, 2, 4]), rng.choice([9, 40])
    cache = CacheManager(blocks, shares_prefixes=shares_prefixes)
    scheduler = Scheduler(cache, StepCostModel(64), *limits, plans_ahead=True)
    arrivals = defaultdict(list)
    for _ in range(rng.randint(2, 9)):
        prompt = [rng.randrange(2)] * rng.randrange(1, blocks * BLOCK_TOKENS - 9)
        owner = Owner(caller := rng.choice("abc"), caller + rng.choice("12"))
        options = {"credit": 9, "owner": owner, "priority": rng.randint(-1, 1)}
        arrivals[rng.randint(1, 20)].append(
            Sequence(prompt, SamplingParams(max_tokens=9), **options)
        )
    readout = SimpleNamespace(states=(), token=lambda row, sequence: Sampled(1))
    step, in_flight, last_token_at = 0, None, 0
    while (arrivals or scheduler.has_work) and step - last_token_at < 3000:
        for sequence in arrivals.pop(step := step + 1, ()):
            scheduler.add(sequence)
        plan = scheduler.schedule(in_flight)
        if in_flight and record_step(scheduler, in_flight, readout):
            last_token_at = step
        in_flight = plan if any(s.still_wants(chunk) for s, chunk in plan) else None
    return scheduler


def test_callers_that_vie_for_a_tight_cache_all_finish():
    for seed in range(400):
        scheduler = vie_for_a_tight_cache(random.Random(seed))

        assert not scheduler.has_work and scheduler.cache.used == 0, seed


def overlapped_and_drafted_steps(streams, copying):
    """On a card whose steps take 10 ms, beside a host that takes 2. Some streams repeat a token."""
    costs = StepCostModel(10**6)
    costs.observe([Chunk([1] * 1000, 0, [0], True)], 1, 0.025)
    scheduler = Scheduler(CacheManager(9999), costs, streams, 9999, 8, plans_ahead=True)
    for n in range(streams):
        prompt = [0] * 30 if n < copying else [1]
        scheduler.add(Sequence(prompt, SamplingParams(max_tokens=999), credit=999))
    readout = SimpleNamespace(
        states=(), token=lambda _, s: Sampled(s.token_ids[-1] and 2 + s.generated)
    )
    in_flight, ahead, drafted = None, 0, 0
    for _ in range(41):
        plan = scheduler.schedule(in_flight)
        ahead += bool(plan and in_flight)
        drafted += any(chunk.drafted for _, chunk in plan)
        if in_flight:
            sampled = len(record_step(scheduler, in_flight, readout))
            costs.observe([chunk for _, chunk in in_flight], sampled, 0.01)
        costs.observe_host(0.002)
        in_flight = plan
    return ahead, drafted


def test_one_streams_drafts_do_not_stall_a_batch():
    assert overlapped_and_drafted_steps(streams=64, copying=1) == (40, 0)


@pytest.mark.parametrize(("streams", "copying"), [(1, 1), (8, 1), (64, 16)])
def test_drafts_that_gain_more_than_the_stall_costs_are_run(streams, copying):
    _, drafted = overlapped_and_drafted_steps(streams, copying)

    assert drafted > 15  # of at most 20: a drafted step takes a turn to launch and one to record


def test_the_hosts_time_leaves_out_the_wait_for_the_device(monkeypatch):
    spent, seen = [], SimpleQueue()

    class Timed(Queue):
        def read_out(self, plan):
            super().read_out(plan)
            self.wait = [100]
            return self

        @property
        def states(self):
            spent.extend(self.wait)
            self.wait = []
            return ()

        def token(self, row, sequence):
            spent.append(2)
            return super().token(row, sequence)

    monkeypatch.setattr(overlapped, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    scheduler = Scheduler(CacheManager(1), StepCostModel(64), 1, 2, plans_ahead=True)
    scheduler.cost_model.observe_host = seen.put
    engine = Engine(Timed(lambda: spent.append(1)), scheduler, list, seen.put)
    engine.add(Sequence([1], SamplingParams(max_tokens=4), credit=4))

    assert [seen.get(timeout=30) for _ in range(4)] == [1, 1, 3, 3]
    engine.thread.stop()


@pytest.mark.parametrize("in_a_step", [True, False])
def test_a_lost_device_ends_the_engine(in_a_step):
    def lose():
        raise DeviceLostError("CUDA error: an illegal memory access was encountered")

    crashes = SimpleQueue()
    engine = Engine(
        Queue(lose), Scheduler(CacheManager(1), StepCostModel(64), 1, 2), list, crashes.put
    )
    if in_a_step:
        engine.add(Sequence([1], SamplingParams(max_tokens=1), credit=1))
    else:
        engine.thread.submit(lose)

    assert isinstance(crashes.get(timeout=30), DeviceLostError)
