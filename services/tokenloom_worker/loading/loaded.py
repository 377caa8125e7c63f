"""What loading hands to a runtime. Importing this module does not import torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenloom.v1.model_pb2 import Model
from tokenloom_service.findings import Finding
from tokenloom_worker.batch import Floats
from tokenloom_worker.text.chat.format import ChatFormat
from tokenloom_worker.text.prompts import Prompts
from tokenloom_worker.text.scoring.inputs import PairFormat
from tokenloom_worker.text.scoring.token_pairs import TokenPairs
from tokenloom_worker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom_worker.loading.backends.backend import Backend


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The limits within which the scheduler works."""

    cache_blocks: int
    window_blocks: int = 0
    state_slots: int = 0
    max_running: int
    step_tokens: int
    draft_tokens: int = 0  # only a batch-invariant network can check drafts and change no token


@dataclass(frozen=True)
class ServedAdapter:
    """It is in memory only while it is in use."""

    info: Model
    size: int  # in bytes
    read: Callable[[], Mapping[str, Any]]  # for the backend's AdapterLoader. May raise a Fault


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How a reranker or a classifier takes its input, and what its logits mean."""

    pairs: PairFormat | None  # None if it does not rerank
    texts: TokenPairs
    labels: Sequence[str]  # empty if it does not classify
    pair_activation: Callable[[Floats], Floats]
    label_activation: Callable[[Floats], Floats]
    instruction: str  # the checkpoint's default prompt
    max_tokens: int | None  # in an input, which may be fewer than the context holds
    # A chat model's score is the first of these tokens' logits, less any second one's.
    answer_ids: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    info: Model
    tokenizer: Tokenizer
    chat_format: ChatFormat | None  # an embedding model has none
    backend: "Backend"
    engine: EngineConfig
    on_gpu: bool
    non_finite: Finding  # what to tell the user if the model gives NaN or infinite values
    adapters: Sequence[ServedAdapter] = ()
    prompts: Prompts = field(default_factory=Prompts)
    scoring: Scoring | None = None
