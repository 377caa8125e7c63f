"""Runs one sequence through a network that no engine owns yet, and judges the result."""

from collections.abc import Iterator

from tokenloom_worker.batch import Chunk, Floats, History, Network, blocks_for

_CHUNK_TOKENS = 64


def run_alone(
    network: Network, sequence: History, after_every_token: bool = False
) -> Iterator[Floats]:
    """The logits that follow the sequence, again each time that a token has been appended."""
    end, is_long, long_after = 0, False, network.cache.spec.long_after
    # The window pool may be smaller than the sequence, so its blocks are used in a ring.
    ring = blocks_for(network.cache.spec.window or 0) + blocks_for(_CHUNK_TOKENS) + 1
    while end < (length := len(sequence.token_ids)):
        if long_after and length > long_after and not is_long:
            end, is_long = 0, True  # what is cached has the rotations of a short sequence
        start, end = end, min(end + _CHUNK_TOKENS, length)
        chunk = Chunk(
            sequence.token_ids[start:end],
            start,
            range(blocks_for(end)),
            wants_logits=end == length,
            sequence=sequence,
            wants_all_logits=after_every_token,
            window_blocks=[index % ring for index in range(blocks_for(end))],
            is_long=is_long,
        )
        yield from network.forward([chunk])[: chunk.logit_rows]


def row_errors(outputs: Floats, expected: Floats) -> Floats:
    """Each row's error, relative to its spread. A constant shift changes no probability."""
    return (outputs - expected).std(axis=1) / expected.std(axis=1)


def relative_error(outputs: Floats, expected: Floats) -> float:
    """The worst row's error."""
    return float(row_errors(outputs, expected).max())
