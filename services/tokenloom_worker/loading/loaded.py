"""What loading hands to a runtime. Importing this module does not import torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenloom.v1.model_pb2 import Model
from tokenloom_service.findings import Finding
from tokenloom_worker.text.chat.format import ChatFormat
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
class LoadedModel:
    info: Model
    tokenizer: Tokenizer
    chat_format: ChatFormat | None  # an embedding model has none
    backend: "Backend"
    engine: EngineConfig
    on_gpu: bool
    non_finite: Finding  # what to tell the user if the model gives NaN or infinite values
    adapters: Sequence[ServedAdapter] = ()
