"""The scheduler, driven by hand over a cache that checks every read."""

import random
import zlib
from collections import Counter
from types import SimpleNamespace

import numpy as np

from harness.checked_cache import CheckedCache
from tokenloom_worker.batch import BLOCK_TOKENS, blocks_for
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.outputs import Sampled
from tokenloom_worker.engine.sampling.scores import Score
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.engine.step_cost import StepCostModel
from tokenloom_worker.engine.steps.record import record_step
from tokenloom_worker.kv_cache import Pool


def next_token(history):
    """Mostly a cycle, so that drafts are often right."""
    stray = zlib.crc32(np.array(history, np.int32)) % 16
    return stray if stray < 2 else (int(history[-1]) + 1) % 4


def text(seed, tokens):
    return random.Random(seed).choices(range(10, 99), k=tokens)


class Rig:
    def __init__(self, spec, blocks=400, windows=100, slots=16, running=4, step=40, drafts=0):
        self.network = CheckedCache(spec, blocks, windows, slots)
        self.cache = CacheManager.of(spec, blocks, windows, slots)
        self.scheduler = Scheduler(self.cache, StepCostModel(64), running, step, drafts)
        self.scheduler.cost_model.min_acceptance = lambda position: 0
        self.outputs, self.computed, self.touched = {}, 0, {pool: set() for pool in Pool}

    def add(self, prompt, max_tokens=4, credit=9999, **options):
        sequence = Sequence(prompt, SamplingParams(max_tokens=max_tokens), credit=credit, **options)
        sequence.cached = self.scheduler.add(sequence)
        self.outputs[sequence] = []
        return sequence

    def grant(self, sequence, tokens):
        sequence.credit += tokens
        self.scheduler.refresh(sequence)

    def step(self, lost=lambda: False):
        """A sequence for which `lost` says so is preempted between its chunk and its record."""
        had_work, plan, rows = self.scheduler.has_work, self.scheduler.schedule(), []
        assert bool(plan) == had_work
        self.check_holdings([chunk for _, chunk in plan])
        for sequence, chunk in plan:
            ids = self.network.run(chunk)
            rows += [ids[: end + 1] for end in range(chunk.end - chunk.logit_rows, chunk.end)]
            self.computed += len(chunk.token_ids)
            if lost():
                self.scheduler.preempt(sequence)
        readout = SimpleNamespace(
            states=np.ones((sum(len(chunk.token_ids) for _, chunk in plan), 1)),
            token=lambda row, sequence: Sampled(next_token(rows[row])),
            score=lambda row, token_id, top: Score(token_id),
        )
        for sequence, output in record_step(self.scheduler, plan, readout):
            self.outputs[sequence].append(output)
        return plan

    def check_holdings(self, chunks):
        """A step uses only what is held. What one chunk writes, no other chunk uses."""
        for pool, part in ((Pool.WINDOW, self.cache.windows), (Pool.STATE, self.cache.states)):
            uses = [self.uses(pool, chunk) for chunk in chunks if part]
            users = Counter(number for read, written in uses for number in {*read, *written})
            assert not part or set(users) <= part.pool.held_without([])
            assert all(users[number] == 1 for _, written in uses for number in written)
            self.touched[pool] |= set(users)

    def uses(self, pool, chunk):
        if pool is Pool.STATE:
            return [chunk.slots.source], [chunk.slots.target, *dict(chunk.slots.saves).values()]
        first = max(0, chunk.start - self.network.spec.window + 1) // BLOCK_TOKENS
        blocks, own = chunk.window_blocks, chunk.start // BLOCK_TOKENS
        return blocks[first:own], blocks[own : blocks_for(chunk.end)]

    def finish(self):
        """Returns how many tokens that computed."""
        before = self.computed
        assert any(not self.step() for _ in range(20_000))
        assert self.cache.used == 0
        return self.computed - before
