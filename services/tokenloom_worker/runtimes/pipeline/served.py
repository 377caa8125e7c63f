"""What the pipeline asks of a model, whichever engine runs it."""

from typing import Any, Protocol

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import failures
from tokenloom.v1.model_pb2 import Model
from tokenloom_worker.text.chat.format import ChatFormat
from tokenloom_worker.text.tokenizer import Tokenizer


class ServedModel(Protocol):
    @property
    def info(self) -> Model: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def chat_format(self) -> ChatFormat | None:
        """An embedding model has none."""

    @property
    def backend(self) -> Any:
        """None if an outside engine runs the model."""


def embeddings_only(model: ServedModel) -> TokenloomError:
    gives = "embeddings" if model.info.embedding_dimensions else "scores"
    problem = f"{model.info.names[0]} gives {gives} only, and cannot chat or complete"
    return failures.invalid("model", problem, Reason.UNSUPPORTED_OPERATION)


def adapter_id(info: Model) -> str:
    """Empty for a base. The name keeps apart two adapters that have the same weights."""
    return f"{info.model_fingerprint} {info.names[0]}" if info.parent else ""
