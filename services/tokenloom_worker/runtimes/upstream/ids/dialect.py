"""What the worker asks of an engine in token ids, whichever engine it is."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.internal.parameters import TABLE, value_of
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.sse import NotAStream, StreamError, read_events
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import Json
from tokenloom_worker.runtimes.upstream.errors import Refusal
from tokenloom_worker.text.tokenizer import Tokenizer

MAX_BIAS = 100  # vLLM cuts a larger bias down to this
SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_MAX_SPREAD = 40  # between the biases of allowed tokens, so that each stays far above the others


@dataclass(frozen=True, kw_only=True)
class DrawRequest:
    """One request to the engine. An answer takes several if it is paused, updated or steered."""

    context: list[int]  # the prompt, and the answer so far
    max_tokens: int
    parameters: pb.Parameters
    seed: int
    seeded_by_caller: bool = False
    ending_ids: Sequence[int] = ()
    allowed: Sequence[int] = ()  # if not empty, no other token may be drawn
    banned: Sequence[int] = ()
    top_logprobs: int | None = None  # None: no logprobs at all
    cache_salt: str = ""

    @property
    def bias(self) -> dict[int, float]:
        return dict(self.parameters.logit_bias) | dict.fromkeys(self.banned, -MAX_BIAS)


class DrawnToken(NamedTuple):
    token_id: int
    logprob: pb.Logprob | None = None


class Step(NamedTuple):
    tokens: list[DrawnToken]
    cached_tokens: int | None = None
    # If the request is abandoned here, how long the engine needs to take it out of its slot.
    release_seconds: float = 0


class Dialect(ABC):
    spare_context = 0  # tokens of its context that the engine keeps back
    needs_test_request = True

    def __init__(self, connection: Connection, upstream: Upstream, tokenizer: Tokenizer) -> None:
        self._connection = connection
        self._engine = upstream.engine
        self._model = {"model": upstream.listed.id}
        self._tokenizer = tokenizer

    @abstractmethod
    def draw(self, request: DrawRequest) -> AsyncGenerator[Step]:
        """May end before `request.max_tokens`. Closing the generator cancels the request."""

    @abstractmethod
    async def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    async def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    async def render(self, messages: list[Json]) -> str:
        """The prompt that the engine's own chat template makes."""

    def honours(self, name: str) -> bool:
        return TABLE[name].openai or name in self._engine.fields

    def _sampling(self, request: DrawRequest) -> Json:
        """Every value is sent, so that a replica with other defaults continues in the same way."""
        values = {
            name: value_of(request.parameters, name) for name in SAMPLING if self.honours(name)
        }
        if not 0 < values["top_k"] < self._tokenizer.size:
            values["top_k"] = self._engine.top_k_off
        values["top_p"] = max(values["top_p"], 1e-9)  # vLLM and SGLang refuse 0
        values["ignore_eos"] = request.parameters.ignore_eos
        values |= self._restriction(request) if request.allowed else _logit_bias(request.bias)
        return {self._engine.fields.get(name, name): value for name, value in values.items()}

    def _restriction(self, request: DrawRequest) -> Json:
        """Biases the allowed tokens above all others.

        A repetition penalty would shrink the bias.
        """
        own = {id_: request.parameters.logit_bias.get(id_, 0) for id_ in request.allowed}
        top = max(own.values())
        lifted = {id_: MAX_BIAS - min(top - bias, _MAX_SPREAD) for id_, bias in own.items()}
        top_k = min(
            len(own), request.parameters.top_k if request.parameters.top_k > 0 else len(own)
        )
        return _logit_bias(lifted) | {"top_k": top_k, "repetition_penalty": 1}

    def _logprob(self, id_: int, logprob: float, top: Sequence[pb.Logprob] = ()) -> pb.Logprob:
        known = id_ < self._tokenizer.size
        return pb.Logprob(
            token_id=id_,
            token=self._tokenizer.token_bytes(id_) if known else b"",
            logprob=logprob,
            control=id_ in self._tokenizer.control_tokens,
            top=top,
        )


async def events_of(pieces: AsyncIterable[bytes]) -> AsyncGenerator[str]:
    """For use inside `Connection.open`."""
    try:
        async with aclosing(read_events(pieces)) as events:
            async for event in events:
                yield event
    except NotAStream as reply:
        raise Refusal(reply.body, unreadable=True) from None
    except StreamError as error:
        raise Refusal(str(error)) from None


def _logit_bias(bias: Mapping[int, float]) -> Json:
    return {"logit_bias": {str(id_): value for id_, value in bias.items()}} if bias else {}
