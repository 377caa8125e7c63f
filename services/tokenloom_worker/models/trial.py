"""Runs one sequence through a network that no engine owns yet, and judges the result."""

from collections.abc import Iterator

from tokenloom_worker.batch import Chunk, Floats, Network, blocks_for
from tokenloom_worker.engine.sequence import Sequence

_CHUNK_TOKENS = 64


def run_alone(network: Network, sequence: Sequence) -> Iterator[Floats]:
    """The logits that follow the sequence, again each time that a token has been appended."""
    while count := min(sequence.uncomputed, _CHUNK_TOKENS):
        start, last = sequence.computed, count == sequence.uncomputed
        tokens, blocks = sequence.token_ids[start : start + count], range(blocks_for(start + count))
        logits = network.forward([Chunk(tokens, start, blocks, last, sequence=sequence)])
        sequence.computed += count
        if last:
            yield logits[0]


def relative_error(outputs: Floats, expected: Floats) -> float:
    """Of the worst row of [rows, width]. A shift of a whole row changes no probability."""
    return float(((outputs - expected).std(axis=1) / expected.std(axis=1)).max())
