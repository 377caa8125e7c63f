"""Turns a Start into a request for the upstream, or refuses it by the name of a field."""

from dataclasses import dataclass

import grpc

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.callers import KEY_ONLY_SALT
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_CHAT, CAPABILITY_COMPLETION
from tokenloom_worker.host.checks import parameters
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import Engine, Json
from tokenloom_worker.runtimes.upstream.errors import unsupported
from tokenloom_worker.runtimes.upstream.translation import continuation, sampling
from tokenloom_worker.runtimes.upstream.translation.chats import chat_fields, ignored_hints
from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.json_text import read_json

_NO_TOKENIZER = "the worker has no tokenizer"


@dataclass(frozen=True, kw_only=True)
class Request:
    route: str
    body: Json
    accepted: pb.Accepted
    engine: Engine
    # What is asked of the upstream. For a resume, that is only the rest of the answer.
    spec: pb.GenerationSpec
    parameters: pb.Parameters
    delivered: pb.DeliveredText | None
    continued: pb.ChatMessage | None
    is_plain: bool  # a replica could continue the answer's text


def build_request(start: pb.Start, upstream: Upstream) -> Request:
    spec, info, engine = start.spec, upstream.info, upstream.engine
    _check(start, upstream)
    asked = resolved = sampling.resolve(spec.parameters, upstream)
    accepted = pb.Accepted(
        parameters=resolved,
        model=info.names[0],
        model_fingerprint=info.model_fingerprint,
        numerics_id=info.numerics_id,
        ignored=ignored_hints(spec.chat, engine),
    )
    if resumed := start.HasField("resume"):
        spec = continuation.remainder(start, resolved, upstream)
        asked = sampling.resolve(spec.parameters, upstream)
    is_plain = continuation.is_plain(spec, upstream)
    continued = continuation.continued_message(spec.chat, upstream)
    body = _body(spec, asked, upstream)
    if is_plain:
        body = continuation.echo_fields(continued, engine) | body | (engine.running_counts or {})
    return Request(
        route="chat/completions" if spec.HasField("chat") else "completions",
        body=body,
        accepted=accepted,
        engine=engine,
        spec=spec,
        parameters=asked,
        delivered=start.resume.delivered if resumed else None,
        continued=continued,
        is_plain=is_plain,
    )


def _body(spec: pb.GenerationSpec, resolved: pb.Parameters, upstream: Upstream) -> Json:
    engine = upstream.engine
    body: Json = {
        "model": upstream.listed.id,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    chat = spec.HasField("chat")
    body |= chat_fields(spec.chat, upstream) if chat else {"prompt": spec.prompt}
    body |= sampling.sampling_fields(spec, resolved, engine) | _format_fields(spec, engine)
    if spec.HasField("logprobs"):
        top = max(1, spec.logprobs.top)  # to llama.cpp, 0 means none at all
        body |= {"logprobs": True, "top_logprobs": top} if chat else {"logprobs": top}
    for name in ("priority", "truncate_prompt_tokens"):
        if value := getattr(spec, name):
            body |= sampling.extra(name, value, engine)
    if spec.keep_prompt_start and spec.truncate_prompt_tokens:
        body |= sampling.extra("truncation_side", "right", engine)
    if spec.no_special_tokens and not chat:
        body |= sampling.extra("add_special_tokens", False, engine)
    return body | _salt_fields(spec.cache_salt, engine)


def _check(start: pb.Start, upstream: Upstream) -> None:
    spec, capabilities = start.spec, upstream.info.capabilities
    parameters.check_spec(spec)
    parameters.check_beside_grammar(spec.parameters, tools.grammar_field(spec))
    if start.resume.HasField("delivered"):
        continuation.check_resume(start, upstream)
    elif start.HasField("resume"):
        message = f"resume is not supported by this model's upstream server: {_NO_TOKENIZER}"
        code = grpc.StatusCode.FAILED_PRECONDITION
        raise TokenloomError(code, Reason.UNSUPPORTED_PARAMETER.value, message, "resume")
    if spec.logprobs.prompt:
        raise unsupported("prompt_logprobs")
    match spec.WhichOneof("input"):
        case None:
            raise invalid("input", "is required: give a prompt or a chat")
        case "prompt_token_ids":
            raise unsupported("prompt", f"it must be text, since {_NO_TOKENIZER}")
        case "prompt" if CAPABILITY_COMPLETION not in capabilities:
            raise unsupported("prompt", "it has no route for completions of plain text")
        case "prompt" if not spec.prompt:
            raise invalid("prompt", "must have at least one token")
        case "chat" if CAPABILITY_CHAT not in capabilities:
            raise unsupported("messages", "it has no route for chat completions with this model")


def _salt_fields(salt: str, engine: Engine) -> Json:
    """A salt that the caller asked for is honoured or refused. A key's salt is optional."""
    optional = salt.startswith(KEY_ONLY_SALT) and "cache_salt" not in engine.fields
    return sampling.extra("cache_salt", salt, engine) if salt and not optional else {}


def _format_fields(spec: pb.GenerationSpec, engine: Engine) -> Json:
    if not (kind := spec.output_format.WhichOneof("kind")):
        return {}
    value = getattr(spec.output_format, kind)
    if kind == "json_schema":
        value = read_json(value, kind)
        if spec.HasField("chat"):
            return engine.schema_in_chat(value)
    elif kind == "choice" and not (value := list(value.texts)):
        raise invalid(kind, "must have at least one entry")
    if kind not in engine.formats:
        raise unsupported(kind, "use a chat" if kind == "json_schema" else "")
    return engine.formats[kind](value)
