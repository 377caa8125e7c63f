"""What the engine reports about a sequence."""

import textwrap
from dataclasses import dataclass
from typing import Literal

from tokenloom_worker.engine.ending import Ending
from tokenloom_worker.engine.sampling.scores import Score
from tokenloom_worker.engine.sequence import Sequence
from tokenloom_worker.prompt_images import PlacedImage


@dataclass(frozen=True, slots=True)
class Queued:
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Scheduled:
    """The sequence's first step has begun. A return after a pause or preemption is not reported."""

    cached_tokens: int  # what the prefix cache held by then
    at: float  # by time.monotonic


@dataclass(frozen=True, slots=True)
class Sampled:
    token_id: int
    score: Score | None = None
    ending: Ending | None = None  # if set, the sequence has left the engine


@dataclass(frozen=True, slots=True)
class Scored:
    """The logprobs of the prompt's next tokens."""

    scores: list[Score]


@dataclass(frozen=True, slots=True)
class Changed:
    """A `change` took effect, after every token reported so far and before the next."""


@dataclass(frozen=True, slots=True)
class NeedsImages:
    """The cache lacks these images' tokens. The sequence is paused until `Engine.supply`."""

    images: list[PlacedImage]


@dataclass(frozen=True, slots=True)
class Read:
    """A sequence that wants no tokens has been computed to its end."""

    logits: tuple[float, ...] = ()  # of its `picked_ids`


@dataclass(frozen=True, slots=True)
class Dropped:
    reason: Literal["out_of_memory", "non_finite_logits", "grammar_failed", "model_failed"]
    detail: str = ""


OUT_OF_MEMORY = Dropped("out_of_memory")
NOT_FINITE = Dropped("non_finite_logits")

Output = Queued | Scheduled | Scored | Sampled | Changed | NeedsImages | Read | Dropped
Outputs = list[tuple[Sequence, Output]]


def dropped_by(error: Exception) -> Dropped:
    """For what a transformers model's own code raises."""
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    return Dropped("model_failed", textwrap.shorten(f"{type(error).__name__}: {error}", 400))
