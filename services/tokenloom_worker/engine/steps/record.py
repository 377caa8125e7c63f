"""Records what each sequence gains from a step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokenloom_worker.batch import Chunk, Floats
from tokenloom_worker.engine.outputs import (
    NOT_FINITE,
    Dropped,
    Output,
    Outputs,
    Read,
    Sampled,
    Scored,
)
from tokenloom_worker.engine.sampling.readout import Readout, scored_positions, with_rows
from tokenloom_worker.engine.sampling.scores import Score
from tokenloom_worker.engine.scheduler import Scheduler
from tokenloom_worker.engine.sequence import GuideError, Plan, Sequence

# A plan assumes the last step's cost of sampling. The cost can jump, as when many choices reach
# a slow part of their grammar at once. Once a caller has used this many times its share of a step,
# the caller's other guided sequences are preempted, and computed again later.
_MAX_OVERRUN = 4


def record_step(scheduler: Scheduler, plan: Plan, readout: Readout) -> Outputs:
    outputs: Outputs = []
    states = readout.states
    spent: dict[str, float] = defaultdict(float)  # seconds, by caller
    most = _MAX_OVERRUN * scheduler.cost_model.sampling_seconds
    for sequence, chunk, rows in with_rows(plan):
        count = len(chunk.token_ids) * chunk.wants_states
        own_states, states = states[:count], states[count:]
        if not sequence.still_wants(chunk):
            continue
        if sequence.guide and spent[sequence.owner.caller] > most:
            scheduler.preempt(sequence)
            continue
        if chunk.wants_states:
            _pool(sequence, chunk, own_states)
        for output in _advance(scheduler, sequence, chunk, readout, rows):
            outputs.append((sequence, output))
            if isinstance(output, Read | Dropped):
                scheduler.remove(sequence)
                break
        spent[sequence.owner.caller] += sequence.sampling_seconds
    return outputs


def _advance(
    scheduler: Scheduler, sequence: Sequence, chunk: Chunk, readout: Readout, rows: range
) -> Iterator[Output]:
    """One sequence's outputs. Stop reading them after a Read or a Dropped."""
    if chunk.wants_all_logits:
        yield _score_prompt(sequence, chunk, readout, rows)
    if chunk.wants_logits and sequence.picked_ids:
        scheduler.record(sequence, len(chunk.token_ids), None)
        yield Read(readout.logits(rows[-1], sequence.picked_ids))
        return
    # Scores use up credit too. With no credit left, the last token is computed again later.
    if chunk.wants_logits and sequence.credit > 0:
        for row, guess in zip(rows[-1 - chunk.drafted :], [*chunk.draft, None], strict=True):
            sampled = _take_token(sequence, readout.token(row, sequence))
            if isinstance(sampled, Dropped):
                yield sampled
                break
            ending = scheduler.record(sequence, sequence.uncomputed, sampled.token_id)
            yield replace(sampled, ending=ending) if ending else sampled
            # The next row holds only if the guess before it was right, and the answer goes on.
            if sampled.token_id != guess or not sequence.blocks:
                break
        return
    scheduler.record(sequence, len(chunk.token_ids), None)
    if not (sequence.uncomputed or chunk.wants_logits):
        yield Read()
    scheduler.refresh(sequence)


def _take_token(sequence: Sequence, sampled: Sampled | Dropped) -> Sampled | Dropped:
    try:
        if sequence.guide and isinstance(sampled, Sampled):
            sequence.guide.advance(sampled.token_id)
    except GuideError as error:
        return Dropped("grammar_failed", str(error))
    return sampled


def _score_prompt(
    sequence: Sequence, chunk: Chunk, readout: Readout, rows: range
) -> Scored | Dropped:
    scores = []
    for position in scored_positions(sequence, chunk):
        found: Score | None = Score(token_id := sequence.token_ids[position])
        if position:
            row = rows[position - 1 - chunk.start]
            found = readout.score(row, token_id, sequence.top_logprobs or 0)
        if found is None:
            return NOT_FINITE
        scores.append(found)
    sequence.unscored = sequence.unscored[len(scores) :]
    sequence.credit -= 1
    return Scored(scores)


def _pool(sequence: Sequence, chunk: Chunk, states: Floats) -> None:
    # After a preemption, a chunk can repeat tokens that are already in the sum.
    sequence.state_sum += states[sequence.pooled - chunk.start :].sum(axis=0, dtype=np.float64)
    sequence.pooled = max(sequence.pooled, chunk.end)
