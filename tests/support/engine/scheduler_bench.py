"""The scheduler, driven by hand."""

import zlib
from array import array

from tokenloom_worker.batch import BLOCK_TOKENS
from tokenloom_worker.engine.cache.manager import CacheManager
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.engine.step_cost import StepCostModel


def next_token(history):
    return zlib.crc32(array("i", history)) % 3


class Bench:
    """A scheduler and a model whose next token depends on all that its cache holds."""

    def __init__(self, blocks=64, max_running=4, step_tokens=40):
        self.scheduler = Scheduler(
            CacheManager(blocks), StepCostModel(64), max_running, step_tokens
        )
        self.max_running, self.step_tokens = max_running, step_tokens
        self.cache = {}

    def add(self, prompt, max_tokens=8, credit=1000, **options):
        sequence = Sequence(prompt, SamplingParams(max_tokens=max_tokens), credit=credit, **options)
        sequence.cached = self.scheduler.add(sequence)
        return sequence

    def grant(self, sequence, tokens):
        sequence.credit += tokens
        self.scheduler.refresh(sequence)

    def step(self):
        had_work, plan = self.scheduler.has_work, self.scheduler.schedule()
        assert bool(plan) == had_work
        assert len(plan) <= self.max_running
        assert sum(len(chunk.token_ids) for _, chunk in plan) <= self.step_tokens
        for sequence, chunk in plan:
            assert sequence.credit > 0
            end = chunk.start + len(chunk.token_ids)
            slots = [(chunk.blocks[n // BLOCK_TOKENS], n % BLOCK_TOKENS) for n in range(end)]
            self.cache.update(zip(slots[chunk.start :], chunk.token_ids, strict=True))
            token = next_token([self.cache[slot] for slot in slots]) if chunk.wants_logits else None
            self.scheduler.record(sequence, len(chunk.token_ids), token)
        held = {block for sequence in self.scheduler.running for block in sequence.blocks}
        assert self.scheduler.cache.used == len(held)
        return {sequence: len(chunk.token_ids) for sequence, chunk in plan}

    def finish(self):
        assert any(not self.step() for _ in range(20_000))
