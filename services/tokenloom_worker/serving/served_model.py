"""A loaded model, with all that serving it takes."""

from dataclasses import dataclass

from tokenloom._rpc import failures
from tokenloom.v1.generate_pb2 import GenerationSpec
from tokenloom.v1.model_pb2 import Model, TokenizeRequest
from tokenloom_worker.engine.loop import Network
from tokenloom_worker.text.chat import ChatFormat
from tokenloom_worker.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    info: Model
    tokenizer: Tokenizer
    chat_format: ChatFormat | None
    network: Network
    cache_blocks: int

    def check_name(self, name: str) -> None:
        if name and name not in self.info.names:
            raise failures.unknown_model(name, list(self.info.names))

    def encode(self, request: GenerationSpec | TokenizeRequest) -> list[int]:
        """The ids of a prompt or a chat. Slow for long ones: call it off the event loop."""
        if request.HasField("prompt"):
            return self.tokenizer.encode_prompt(request.prompt)
        if not request.HasField("chat"):
            raise failures.invalid("input", "is required: give a prompt or a chat")
        if self.chat_format is None:
            problem = "need a chat template, and this checkpoint has none: send a prompt instead"
            raise failures.invalid("messages", problem, "no_chat_template")
        return self.chat_format.encode(request.chat.messages)
