"""A model that is ready to compute."""

from dataclasses import dataclass, field

import torch

from tokenloom.v1 import model_pb2 as pb
from tokenloom_worker.batch import AdapterLoader, Network
from tokenloom_worker.engine.sampling.readout import Runner
from tokenloom_worker.models.hf.encoders.encoder import Encoder
from tokenloom_worker.models.vision.vision import Vision
from tokenloom_worker.ranks.group import Ranks

_GENERATING = (
    pb.CAPABILITY_COMPLETION,
    pb.CAPABILITY_CHAT,
    pb.CAPABILITY_RESUME,
    pb.CAPABILITY_UPDATE,
    pb.CAPABILITY_LOGPROBS,
)


@dataclass(kw_only=True)
class Backend:
    description: str
    arithmetic: torch.dtype
    numerics: str  # what its bits depend on, besides the model and the dtype of its weights
    network: Network | None = None
    encoder: Encoder | None = None
    adapters: AdapterLoader | None = None
    vision: Vision | None = None
    why_no_images: str = ""  # of a checkpoint that was made to take them
    batch_invariant: bool = False
    device_runner: Runner | None = None  # without one, tokens are sampled on the CPU
    ranks: Ranks = field(default_factory=Ranks)
    free_gpu_bytes: int | None = None  # for the cache, on all ranks together

    @property
    def capabilities(self) -> list["pb.Capability.ValueType"]:
        invariant = [pb.CAPABILITY_BATCH_INVARIANT] if self.batch_invariant else []
        images = [pb.CAPABILITY_IMAGES] if self.vision else []
        return [*_GENERATING, *invariant, *images] if self.network else []
