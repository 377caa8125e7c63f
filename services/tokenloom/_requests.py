"""Builds protobuf requests from Python values. The worker checks their ranges."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tokenloom._rpc.deadlines import set_timeout
from tokenloom._rpc.failures import invalid, quoted
from tokenloom.options import Options, Parameters
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.embed_pb2 import EmbedRequest
from tokenloom.v1.model_pb2 import TokenizeRequest

Messages = str | Sequence[Mapping[str, str]]
Prompt = str | Sequence[int]

_INT32_MAX = 2**31 - 1


def chat_start(messages: Messages, options: Options) -> pb.Start:
    start = _start(options)
    start.spec.chat.CopyFrom(_chat(messages))
    return start


def completion_start(prompt: Prompt, options: Options) -> pb.Start:
    start = _start(options)
    with _field("prompt"):
        if isinstance(prompt, str):
            start.spec.prompt = prompt
        else:
            start.spec.prompt_token_ids.CopyFrom(pb.TokenIds(ids=prompt))
    return start


def tokenize_request(text: Messages, model: str | None) -> TokenizeRequest:
    if not isinstance(text, str):
        return TokenizeRequest(model=model or "", chat=_chat(text))
    with _field("prompt"):
        return TokenizeRequest(model=model or "", prompt=text)


def embed_request(
    inputs: Sequence[Prompt], model: str | None, dimensions: int | None, truncate: bool
) -> EmbedRequest:
    with _field("dimensions"):
        request = EmbedRequest(model=model or "", dimensions=dimensions, truncate=truncate)
    with _field("input"):
        for item in [inputs] if isinstance(inputs, str) else inputs:
            if isinstance(item, str):
                request.inputs.add(text=item)
            else:
                request.inputs.add(token_ids=pb.TokenIds(ids=item))
    return request


def update(values: Parameters) -> pb.Update:
    _refuse_unknown(values, Parameters)
    parameters = _parameters(values)
    given = [
        name for name in ("logit_bias", "stop", "stop_token_ids") if values.get(name) is not None
    ]
    return pb.Update(parameters=parameters, clear=given)


def _start(options: Options) -> pb.Start:
    _refuse_unknown(options, Options)
    start = pb.Start(spec=pb.GenerationSpec(parameters=_parameters(options)))
    for name in ("model", "choice_index", "priority", "cache_salt", "request_id"):
        if (value := options.get(name)) is not None:
            with _field(name):
                setattr(start if name == "request_id" else start.spec, name, value)
    if (timeout := options.get("timeout")) is not None:
        if not timeout > 0:
            raise invalid("timeout", f"must be above 0 seconds, not {timeout}")
        set_timeout(start, timeout)
    return start


def _parameters(values: Mapping[str, Any]) -> pb.Parameters:
    parameters = pb.Parameters()
    for name, value in values.items():
        if value is None or name not in Parameters.__annotations__:
            continue
        with _field(name):
            if name in ("max_tokens", "top_k"):  # any huge number means "no limit"
                value = min(value, _INT32_MAX)
            elif name == "seed":  # OpenAI's seeds are signed
                value %= 2**64
            elif name == "stop" and isinstance(value, str):
                value = [value]
            parameters.MergeFrom(pb.Parameters(**{name: value}))
    return parameters


def _chat(messages: Messages) -> pb.Chat:
    chat = pb.Chat()
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    for index, turn in enumerate(turns):
        with _field(f"messages[{index}]"):
            chat.messages.add(**turn)
    return chat


def _refuse_unknown(values: Mapping[str, object], known: type) -> None:
    if unknown := values.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {quoted(min(unknown))}")


@contextmanager
def _field(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid(name, f"is not valid: {str(error)[:200]}") from error
