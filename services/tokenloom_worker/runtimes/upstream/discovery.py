"""Learns what the upstream serves and can do, without making it generate."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass

from tokenloom import TokenloomError
from tokenloom.internal.parameters import LLAMA_CPP, TABLE
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import quoted
from tokenloom.v1 import model_pb2 as pb
from tokenloom.v1.generate_pb2 import Parameters
from tokenloom_service.process import ServiceError
from tokenloom_worker.runtimes.upstream import engines, errors
from tokenloom_worker.runtimes.upstream.connection import Connection, Shape
from tokenloom_worker.runtimes.upstream.translation.replies import (
    ListedModel,
    LlamaPrompt,
    LlamaProps,
    ModelList,
    OllamaModel,
    Reply,
    SglangModel,
)
from tokenloom_worker.settings import WorkerSettings

_NAMED_MODELS = 50
_OLLAMA_GREETING = b"Ollama is running"
_BEGUN_ANSWER = "The answer begins"
_DOT = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
_TEXT_ONLY = re.compile(r"not a multimodal model|at most 0 image", re.IGNORECASE)  # vLLM's words
# The parameters that llama.cpp honours, and for which a model can have a default of its own.
_LLAMA_DEFAULTS = [
    name
    for name, row in TABLE.items()
    if row.config_key and row.neutral is not None and (row.openai or LLAMA_CPP in row.engines)
]


@dataclass(frozen=True, kw_only=True)
class Upstream:
    listed: ListedModel
    engine: engines.Engine
    info: pb.Model
    slots: int  # how many generations the upstream runs at once, or 0 if unknown
    continues_messages: bool = False


def is_named(entry: ListedModel, name: str) -> bool:
    return name in (entry.id, entry.id.removesuffix(":latest"), *entry.aliases)  # Ollama's tag


class Unlisted(ListedModel):
    """The model of a server that chats, and has no list."""


async def find_model(
    connection: Connection, name: str, by_name_only: bool, last: ListedModel | None = None
) -> ListedModel:
    """A server's only model may have any id: llama-server's is the name of a file."""
    try:
        listed = (await connection.call(ModelList, "models")).data
    except TokenloomError as error:
        if error.reason in (Reason.UPSTREAM_NOT_FOUND, Reason.UNSUPPORTED_OPERATION) and (
            isinstance(last, Unlisted)
            or await connection.has_route("chat/completions", {"model": name, "messages": {}})
        ):
            return Unlisted(id=name)
        raise
    if not listed:
        raise errors.broken(f"{connection.name} lists no model")
    if named := [entry for entry in listed if is_named(entry, name)]:
        return named[0]
    if len(listed) == 1 and not by_name_only:
        return listed[0]
    ids = ", ".join(entry.id for entry in listed[:_NAMED_MODELS])
    more = ", and more" * (len(listed) > _NAMED_MODELS)
    raise ServiceError(f"{connection.name} has no model {quoted(name)}. It has: {ids}{more}")


async def describe(
    connection: Connection, listed: ListedModel, settings: WorkerSettings
) -> Upstream:
    engine = await _identify(connection, listed)
    props = await _llama_props(connection) if engine is engines.LLAMA_CPP else LlamaProps()
    own_context = (
        props.default_generation_settings.n_ctx
        or listed.meta.n_ctx
        or listed.max_model_len
        or listed.context_length
    )
    if 0 < own_context < (settings.max_model_len or 0):
        raise ServiceError(
            f"--max-model-len {settings.max_model_len} is more than the context of "
            f"{connection.name}, which is {own_context} tokens"
        )
    capabilities = await _capabilities(connection, listed, engine, props)
    info = pb.Model(
        names=settings.names(),
        context_length=settings.max_model_len or own_context,
        vocab_size=listed.meta.n_vocab,
        # The weights are out of sight, so these are digests of names.
        model_fingerprint=_digest(settings.names()[0], listed.id),
        numerics_id=_digest(engine.name, connection.name),
        capabilities=capabilities,
        defaults=_defaults(props),
        embedding_dimensions=listed.meta.n_embd if pb.CAPABILITY_EMBED in capabilities else 0,
    )
    info.load_time.GetCurrentTime()
    return Upstream(
        listed=listed,
        engine=engine,
        info=info,
        slots=props.total_slots,
        continues_messages=await _continues_messages(connection, listed, engine),
    )


async def _identify(connection: Connection, listed: ListedModel) -> engines.Engine:
    engine = engines.KNOWN.get(listed.owned_by, engines.UNKNOWN)
    if engine in (engines.UNKNOWN, engines.OLLAMA_V1):
        with suppress(TokenloomError):
            async with connection.open("../") as page:
                if await page.read(len(_OLLAMA_GREETING)) == _OLLAMA_GREETING:
                    return engines.OLLAMA
    return engine


async def _if_told(
    connection: Connection, shape: type[Shape], route: str, body: object = None
) -> Shape | None:
    """For a route that an old release lacks, or that a proxy may hide or guard."""
    try:
        return await connection.call(shape, route, body)
    except TokenloomError:
        return None


async def _continues_messages(
    connection: Connection, listed: ListedModel, engine: engines.Engine
) -> bool:
    """Under --no-prefill-assistant, llama.cpp would begin another answer instead."""
    if engine is not engines.LLAMA_CPP:
        return engine.continuing is not None
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _BEGUN_ANSWER}]
    body = {"model": listed.id, "messages": turns, "chat_template_kwargs": engines.NO_THINKING}
    told = await _if_told(connection, LlamaPrompt, "../apply-template", body)
    return told is None or told.prompt.endswith(_BEGUN_ANSWER)


async def _llama_props(connection: Connection) -> LlamaProps:
    try:
        return await connection.call(LlamaProps, "../props")
    except TokenloomError as error:
        # A proxy may pass only /v1 on, and in router mode the route wants a model's name.
        if error.reason in (Reason.UPSTREAM_NOT_FOUND, Reason.UPSTREAM_REFUSED):
            return LlamaProps()
        raise


async def _told_abilities(
    connection: Connection, listed: ListedModel, engine: engines.Engine
) -> list[str]:
    """In Ollama's words. Ollama and SGLang have every route, whatever the model can do."""
    if engine is engines.OLLAMA:
        shown = await _if_told(connection, OllamaModel, "../api/show", {"model": listed.id})
        return shown.capabilities if shown else []
    for route in ("../model_info", "../get_model_info") if engine is engines.SGLANG else ():
        if model := await _if_told(connection, SglangModel, route):
            vision = ["vision"] * model.has_image_understanding
            return ["completion", "tools", *vision] if model.is_generation else ["embedding"]
    return []


async def _capabilities(
    connection: Connection, listed: ListedModel, engine: engines.Engine, props: LlamaProps
) -> list["pb.Capability.ValueType"]:
    async def has(route: str, input_field: str) -> bool:
        return await connection.has_route(route, {"model": listed.id, input_field: {}})

    if told := await _told_abilities(connection, listed, engine):
        completes = chats = "completion" in told
        embeds, takes_tools = "embedding" in told, "tools" in told
        sees = "vision" in told
    else:
        completes, embeds = await has("completions", "prompt"), await has("embeddings", "input")
        chats = completes or not embeds or await has("chat/completions", "messages")
        # llama.cpp takes tools that its template never shows to the model.
        takes_tools = props.chat_template_caps.get("supports_tools", True)
        sees = chats and await _may_see(connection, listed, engine, props)
    # Only these two have the route just for a model that can use it.
    reranks = engine in (engines.LLAMA_CPP, engines.VLLM) and await has("rerank", "documents")
    chats = chats and (completes or not reranks)
    has_it = {
        # Ollama's /v1/completions puts the prompt into the chat template.
        pb.CAPABILITY_COMPLETION: completes and engine is not engines.OLLAMA_V1,
        pb.CAPABILITY_CHAT: chats,
        pb.CAPABILITY_EMBED: embeds,
        pb.CAPABILITY_RERANK: reranks,
        pb.CAPABILITY_OUTPUT_FORMAT: chats,
        pb.CAPABILITY_TOOLS: chats and takes_tools,
        pb.CAPABILITY_LOGPROBS: chats,
        pb.CAPABILITY_REASONING: "</think>" in props.chat_template or "thinking" in told,
        pb.CAPABILITY_RESUME_TEXT: chats and engine.running_counts is not None,
        pb.CAPABILITY_IMAGES: chats and sees,
    }
    return [capability for capability, present in has_it.items() if present]


async def _may_see(
    connection: Connection, listed: ListedModel, engine: engines.Engine, props: LlamaProps
) -> bool:
    """A server that does not tell is sent images, and refuses them in its own words."""
    if engine is engines.LLAMA_CPP:
        return bool(props.modalities.get("vision"))
    if engine is engines.VLLM:
        turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": _DOT}}]}
        try:
            await connection.call(Reply, "../tokenize", {"model": listed.id, "messages": [turn]})
        except TokenloomError as error:
            return not _TEXT_ONLY.search(error.message)
    return True


def _defaults(props: LlamaProps) -> Parameters:
    told, spelt = props.default_generation_settings.params, engines.LLAMA_CPP.fields
    values = {name: told.get(spelt.get(name, name)) for name in _LLAMA_DEFAULTS}
    # The values have been through float32.
    return Parameters(**{name: round(v, 6) for name, v in values.items() if v is not None})


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(("upstream", *parts)).encode()).hexdigest()
