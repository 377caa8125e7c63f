"""The images in a prompt, as the scheduler and the networks see them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(eq=False)
class PlacedImage:
    digest: bytes  # of all that its features depend on
    runs: Sequence[range]  # the positions of its tokens. Text may lie between its tiles
    # Float32 [tokens, 1 + early layers, width]: each token's embedding, and then what the first
    # layers add to their output. None until the engine asks, and again once the prompt is read.
    features: Any = None


class ImageRows(NamedTuple):
    """Consecutive image tokens of a chunk."""

    first: int  # counted from the chunk's start
    features: Any
    run: range  # the whole run's positions


@dataclass(eq=False)
class PromptImages:
    images: Sequence[PlacedImage]  # in the prompt's order
    filler_id: int = 0  # a network looks this token up in place of an image's
    both_ways: bool = False  # a run's tokens see each other, so no chunk may end inside a run
    # For RoPE with several axes: integers [prompt tokens, 3], of time, height and width.
    coordinates: Any = None
    shift: int = 0  # from the position of a generated token to its coordinates

    def missing(self, computed: int) -> list[PlacedImage]:
        """The images that have tokens still to compute, and no features."""
        return [i for i in self.images if i.features is None and i.runs[-1].stop > computed]

    def forget_features(self) -> None:
        for image in self.images:
            image.features = None

    def rows(self, start: int, end: int) -> Iterator[ImageRows]:
        for image in self.images:
            earlier = 0
            for run in image.runs if image.runs[-1].stop > start else ():
                if (first := max(start, run.start)) < (last := min(end, run.stop)):
                    own = slice(earlier + first - run.start, earlier + last - run.start)
                    yield ImageRows(first - start, image.features[own], run)
                earlier += len(run)

    def coordinates_of(self, start: int, end: int) -> list[list[int]]:
        known: list[list[int]] = self.coordinates[start:end].tolist()
        return known + [[p + self.shift] * 3 for p in range(start + len(known), end)]

    def run_cut_at(self, end: int) -> range | None:
        """The run that a chunk would wrongly split, if it ended here."""
        runs = (run for image in self.images for run in image.runs) if self.both_ways else ()
        return next((run for run in runs if run.start < end < run.stop), None)

    def digests(self, start: int, end: int) -> bytes:
        """Of the images that begin at these positions."""
        return b"".join(i.digest for i in self.images if start <= i.runs[0].start < end)
