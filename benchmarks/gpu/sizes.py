"""The model and the loads: for a card, and far smaller for Triton's interpreter."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers


@dataclass(frozen=True)
class Load:
    streams: int
    requests: int
    prompt_tokens: int
    answer_tokens: int
    cached: bool = False  # the prompts are read before the clock starts
    repeats: bool = False  # every answer is one token over and over, so drafts are right


@dataclass(frozen=True, kw_only=True)
class Sizes:
    shape: dict[str, int]  # where it differs from the defaults of LlamaConfig
    dtype: torch.dtype
    device: torch.device
    step_tokens: int
    # For equal bits: a prompt that is too long for one part of attention, the sizes of its last
    # chunk, and of the batch in which its last token is decoded.
    prompt_tokens: int
    chunks: tuple[int, ...]
    batches: tuple[int, ...]
    failover_tokens: int
    loads: tuple[Load, ...]  # the first is one stream
    worker_flags: tuple[object, ...]

    def config(self, **changes: int) -> Any:
        return transformers.LlamaConfig(bos_token_id=0, eos_token_id=1, **self.shape | changes)

    def excerpt(self) -> Any:
        """The config with two layers at most."""
        return self.config(num_hidden_layers=min(2, self.config().num_hidden_layers))


ON_A_CARD = Sizes(
    shape={
        "vocab_size": 128256,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    dtype=torch.bfloat16,
    device=torch.device("cuda:0"),
    step_tokens=1280,
    prompt_tokens=4000,
    chunks=(1, 7, 20, 37, 100, 200, 300, 1280),
    batches=(5, 32, 64, 128, 256),
    failover_tokens=2000,
    loads=(
        Load(streams=1, requests=3, prompt_tokens=41, answer_tokens=256),
        Load(streams=256, requests=1024, prompt_tokens=512, answer_tokens=256),
        Load(streams=5, requests=5, prompt_tokens=7900, answer_tokens=256, cached=True),
        Load(streams=1, requests=3, prompt_tokens=41, answer_tokens=256, repeats=True),
    ),
    worker_flags=("--device", "cuda:0"),
)

INTERPRETED = Sizes(
    shape={
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 16,
    },
    dtype=torch.float16,  # the interpreter has no bfloat16
    device=torch.device("cpu"),
    step_tokens=32,
    prompt_tokens=260,
    chunks=(1, 20),
    batches=(3,),
    failover_tokens=8,
    loads=(
        Load(streams=1, requests=1, prompt_tokens=2, answer_tokens=2),
        Load(streams=2, requests=2, prompt_tokens=2, answer_tokens=3, cached=True, repeats=True),
    ),
    worker_flags=("--device", "cpu", "--max-running", 2, "--weight-cache-gb", 0),
)
