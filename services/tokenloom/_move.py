"""A change of worker in the middle of an answer."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Move:
    """A worker resumed the answer, after a failover or a hand-over.

    Attributes:
        position: How many tokens were written before. This worker wrote from the next one on.
    """

    position: int
    worker_id: str
    worker_address: str
