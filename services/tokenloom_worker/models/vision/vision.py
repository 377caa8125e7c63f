"""All that a served model needs to take images."""

from dataclasses import dataclass

from tokenloom_worker.kernels.interface import ImageUse
from tokenloom_worker.models.vision.processor import Processor
from tokenloom_worker.models.vision.tower import Tower


@dataclass(frozen=True, kw_only=True)
class Vision:
    processor: Processor
    tower: Tower
    use: ImageUse
    numerics_id: str  # replicas with the same one make the same features
    token_id: int  # in a prompt, it stands for one row of features
    filler_id: int  # see PromptImages
    width: int
    max_images: int | None  # in a request
    longest_run: int  # of tokens that see each other, and so must fit in one step. 0: none do
