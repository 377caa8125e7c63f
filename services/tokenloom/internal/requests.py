"""Builds protobuf requests from Python values. The worker checks their ranges."""

import json
from collections.abc import Iterable, Iterator, Mapping, MutableSequence, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

from tokenloom._options import ChatOptions, Options
from tokenloom.internal.content import set_parts
from tokenloom.internal.parameters import COLLECTIONS, TABLE, Parameters
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.deadlines import checked_timeout, set_timeout
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.embed_pb2 import EmbedRequest, ScoreRequest
from tokenloom.v1.model_pb2 import DetokenizeRequest, TokenizeRequest

Messages = str | Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]

# Set on a thread that builds a large request beside an event loop, which a long C call would stop.
shares_the_gil: ContextVar[bool] = ContextVar("shares_the_gil", default=False)

_INT32_MAX = 2**31 - 1
_IDS_PER_CALL = 2**15
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_PLAIN_CHAT_OPTIONS = (
    "chat_template_kwargs",
    "continue_final_message",
    "parallel_tool_calls",
    "reasoning_budget",
    "reasoning_effort",
)
_TOOL_CHOICES = {
    "auto": pb.TOOL_CHOICE_AUTO,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}


def chat_start(messages: Messages, options: ChatOptions) -> pb.Start:
    _refuse_unknown(options, ChatOptions)
    start = _start(options)
    start.spec.chat.CopyFrom(_chat(messages, options))
    return start


def completion_start(prompt: Prompt, options: Options) -> pb.Start:
    _refuse_unknown(options, Options)
    start = _start(options)
    with _field("prompt"):
        if isinstance(prompt, str):
            start.spec.prompt = prompt
            start.spec.no_special_tokens = options.get("add_special_tokens") is False
        else:
            start.spec.prompt_token_ids.SetInParent()
            _extend(start.spec.prompt_token_ids.ids, prompt)
    return start


def tokenize_request(text: Messages, options: ChatOptions) -> TokenizeRequest:
    _refuse_unknown(options, ChatOptions)
    model = options.get("model")
    if options.get("truncate_prompt_tokens") is not None:
        problem = "is not supported when tokenizing, which cuts nothing"
        raise invalid("truncate_prompt_tokens", problem, Reason.UNSUPPORTED_PARAMETER)
    if not isinstance(text, str):
        return TokenizeRequest(model=model or "", chat=_chat(text, options))
    if options.get("tools"):
        problem = "need messages: a prompt has no template"
        raise invalid("tools", problem, Reason.UNSUPPORTED_PARAMETER)
    with _field("prompt"):
        bare = options.get("add_special_tokens") is False
        return TokenizeRequest(model=model or "", prompt=text, no_special_tokens=bare)


def detokenize_request(token_ids: Sequence[int], model: str | None) -> DetokenizeRequest:
    with _field("token_ids"):
        request = DetokenizeRequest(model=model or "")
        _extend(request.token_ids, token_ids)
    return request


def embed_request(
    inputs: Sequence[Prompt],
    model: str | None,
    dimensions: int | None,
    truncate: bool,
    prompt_name: str | None = None,
    input_type: str | None = None,
) -> EmbedRequest:
    with _field("dimensions"):
        request = EmbedRequest(model=model or "", dimensions=dimensions, truncate=truncate)
    with _field("prompt_name"):
        request.prompt_name = prompt_name or ""
    with _field("input_type"):
        request.input_type = input_type or ""
    with _field("inputs"):
        for item in [inputs] if isinstance(inputs, str) else inputs:
            if isinstance(item, str):
                request.inputs.add(text=item)
            else:
                _extend(request.inputs.add(token_ids=pb.TokenIds()).token_ids.ids, item)
    return request


def classify_request(texts: Sequence[str], model: str | None, truncate: bool) -> ScoreRequest:
    with _field("texts"):
        listed = [texts] if isinstance(texts, str) else texts
        return ScoreRequest(model=model or "", texts=listed, truncate=truncate)


def rerank_request(
    query: str, documents: Sequence[str], model: str | None, instruction: str | None, truncate: bool
) -> ScoreRequest:
    request = ScoreRequest(model=model or "", truncate=truncate)
    with _field("query"):
        request.queries.append(query)
    with _field("documents"):
        request.texts.extend([documents] if isinstance(documents, str) else documents)
    if instruction is not None:
        with _field("instruction"):
            request.instruction = instruction
    return request


def update(values: Parameters) -> pb.Update:
    _refuse_unknown(values, Parameters)
    parameters = _parameters(values)
    given = [name for name in COLLECTIONS if values.get(name) is not None]
    return pb.Update(parameters=parameters, clear=given)


def _start(options: Options) -> pb.Start:
    start = pb.Start(spec=pb.GenerationSpec(parameters=_parameters(options)))
    for name in ("model", "choice_index", "priority", "cache_salt", "request_id"):
        if (value := options.get(name)) is not None:
            with _field(name):
                setattr(start if name == "request_id" else start.spec, name, value)
    if (keep := options.get("truncate_prompt_tokens")) is not None:
        with _field("truncate_prompt_tokens"):
            start.spec.truncate_prompt_tokens = min(keep, _INT32_MAX)
        if (side := options.get("truncation_side")) not in (None, "left", "right"):
            raise invalid("truncation_side", f"must be left or right, not {quoted(str(side))}")
        start.spec.keep_prompt_start = side == "right"
    if (timeout := options.get("timeout")) is not None:
        set_timeout(start, checked_timeout(timeout))
    if options.get("logprobs") is not None or options.get("prompt_logprobs"):
        with _field("logprobs"):
            top, prompt = options.get("logprobs") or 0, bool(options.get("prompt_logprobs"))
            start.spec.logprobs.CopyFrom(pb.LogprobOptions(top=top, prompt=prompt))
    _set_format(start.spec.output_format, options)
    start.lenient_schema = bool(options.get("lenient_schema"))
    return start


def _set_format(output_format: pb.OutputFormat, options: Mapping[str, Any]) -> None:
    given = [n for n in ("json_schema", "regex", "choice", "grammar") if options.get(n) is not None]
    if len(given) > 1:
        raise invalid(given[1], f"cannot be combined with {given[0]}")
    for name in given:
        with _field(name):
            value: Any = _json(options[name]) if name == "json_schema" else options[name]
            if name == "choice":
                value = pb.Texts(texts=[value] if isinstance(value, str) else value)
            output_format.CopyFrom(pb.OutputFormat(**{name: value}))


def _parameters(values: Mapping[str, Any]) -> pb.Parameters:
    parameters = pb.Parameters()
    for name, value in values.items():
        if value is None or name not in TABLE:
            continue
        with _field(name):
            if TABLE[name].saturates:
                value = min(value, _INT32_MAX)
            elif name == "seed":  # OpenAI's seeds are signed
                value %= 2**64
            elif name == "stop" and isinstance(value, str):
                value = [value]
            parameters.MergeFrom(pb.Parameters(**{name: value}))
    return parameters


def _chat(messages: Messages, options: Mapping[str, Any]) -> pb.Chat:
    chat = pb.Chat()
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    for index, turn in enumerate(turns):
        with _field(f"messages[{index}]"):
            calls = [_tool_call(call) for call in turn.get("tool_calls") or ()]
            if isinstance(parts := turn.get("content"), list | tuple):
                message = chat.messages.add(**{**turn, "tool_calls": calls, "content": ""})
                set_parts(message, parts, f"messages[{index}].content")
            else:
                chat.messages.add(**{**turn, "tool_calls": calls})
    for index, tool in enumerate(options.get("tools") or ()):
        with _field(f"tools[{index}]"):
            function = tool.get("function", tool)
            chat.tools.add(**{**function, "parameters": _json(function.get("parameters"))})
    with _field("tool_choice"):
        if isinstance(choice := options.get("tool_choice") or "auto", str):
            if choice not in _TOOL_CHOICES:
                raise ValueError(f"give auto, none, required or a tool, not {quoted(choice)}")
            chat.tool_choice = _TOOL_CHOICES[choice]
        else:
            chat.tool_choice = pb.TOOL_CHOICE_REQUIRED
            chat.tool_name = choice.get("function", choice)["name"]
            if not chat.tool_name:
                raise ValueError("its name is empty")
    for name in _PLAIN_CHAT_OPTIONS:
        if (value := options.get(name)) is not None:
            with _field(name):
                setattr(chat, name, _json(value) if name == "chat_template_kwargs" else value)
    return chat


def _tool_call(call: pb.ToolCall | Mapping[str, Any]) -> pb.ToolCall:
    if isinstance(call, pb.ToolCall):
        return call
    function = call.get("function", call)
    arguments = _json(function.get("arguments"))
    return pb.ToolCall(id=call.get("id") or "", name=function["name"], arguments=arguments)


def _extend(field: MutableSequence[int], ids: Iterable[int]) -> None:
    """In batches, so that other threads get the GIL between them."""
    rest = iter(ids)
    while batch := list(islice(rest, _IDS_PER_CALL)):
        field.extend(batch)


def json_text(value: Any) -> str:
    # `iterencode` is the slower of the two, and written in Python.
    return "".join(_ENCODER.iterencode(value)) if shares_the_gil.get() else _ENCODER.encode(value)


def _json(value: Any) -> str:
    """A string is taken to be JSON already."""
    if value is None or isinstance(value, str):
        return value or ""
    return json_text(value)


def _refuse_unknown(values: Mapping[str, object], known: type) -> None:
    if unknown := values.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {quoted(min(unknown))}")


@contextmanager
def _field(name: str) -> Iterator[None]:
    try:
        yield
    except (
        TypeError,
        ValueError,
        OverflowError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        raise invalid(name, f"is not valid: {str(error)[:200]}") from error
