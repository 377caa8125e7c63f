"""Parameters in the upstream's spelling. A parameter that it might ignore is refused by name."""

import zlib
from typing import Any

from tokenloom.internal.parameters import COLLECTIONS, TABLE
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.host.checks import parameters
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import Engine, Json
from tokenloom_worker.runtimes.upstream.errors import unsupported

_HANDLED_APART = ("seed", "stop", "include_stop_text", "logit_bias")
_ANY_TOKEN_ID = 2**31
_RANDOM_SEED = 2**32 - 1  # llama.cpp's seeds have 32 bits, and this one means none


def resolve(given: pb.Parameters, upstream: Upstream) -> pb.Parameters:
    """What is known to apply. The server fills in the rest, as it does for any caller."""
    info = upstream.info
    parameters.check(given, info.vocab_size or _ANY_TOKEN_ID)
    if given.HasField("max_tokens") and not given.max_tokens:
        raise unsupported("max_tokens", "it must be at least 1")
    resolved = pb.Parameters()
    resolved.MergeFrom(info.defaults)
    resolved.MergeFrom(given)
    if 0 < info.context_length < resolved.max_tokens:
        resolved.max_tokens = info.context_length
    resolved.stop[:] = [stop for stop in dict.fromkeys(given.stop) if stop]
    return resolved


def sampling_fields(spec: pb.GenerationSpec, resolved: pb.Parameters, engine: Engine) -> Json:
    body: Json = {}
    for field, _ in spec.parameters.ListFields():
        name, value = field.name, getattr(resolved, field.name)
        if name in _HANDLED_APART:
            continue
        if TABLE[name].openai:
            body[name] = value
        elif name == "top_k" and (value <= 0 or value == 2**31 - 1):
            body |= {name: engine.top_k_off} if name in engine.fields else {}
        elif name in engine.fields:
            body |= extra(name, list(value) if name in COLLECTIONS else value, engine)
        elif value != TABLE[name].neutral:
            raise unsupported(name)
    if any(resolved.logit_bias.values()) and not engine.takes_logit_bias:
        raise unsupported("logit_bias")
    if resolved.logit_bias:
        body["logit_bias"] = {str(id_): bias for id_, bias in resolved.logit_bias.items()}
    if resolved.HasField("seed"):
        body["seed"] = _seed(resolved.seed, spec.choice_index)
    return body | _stop_fields(resolved, engine)


def extra(name: str, value: Any, engine: Engine) -> Json:
    """A field that OpenAI's API does not have."""
    if name not in engine.fields:
        raise unsupported(name)
    return {engine.fields[name]: value}


def _seed(seed: int, choice_index: int) -> int:
    """Choices are separate requests, which would all be alike under one seed."""
    if seed < _RANDOM_SEED and not choice_index:
        return seed
    return zlib.crc32(b"%d %d" % (seed, choice_index)) >> 1


def _stop_fields(resolved: pb.Parameters, engine: Engine) -> Json:
    """OpenAI's API does not tell a stop string from an end token, so we look for them ourselves.

    That cuts the stream before its usage. Without running counts, the server is left to stop.
    """
    if not resolved.stop:
        return {}
    if engine.running_counts:
        return engine.running_counts
    return {} if resolved.include_stop_text else {"stop": list(resolved.stop)}
