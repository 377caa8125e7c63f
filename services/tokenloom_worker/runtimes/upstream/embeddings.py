"""Answers Embed through the upstream's /embeddings."""

import math

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse
from tokenloom.v1.model_pb2 import CAPABILITY_EMBED
from tokenloom_worker.host.checks.embed_limits import check_count, check_shape, input_field
from tokenloom_worker.host.checks.parameters import check_known_fields
from tokenloom_worker.runtimes.upstream.connection import Connection
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import OLLAMA, Engine, Json
from tokenloom_worker.runtimes.upstream.errors import broken, unsupported
from tokenloom_worker.runtimes.upstream.translation.ollama import Embedded
from tokenloom_worker.runtimes.upstream.translation.replies import Vectors
from tokenloom_worker.runtimes.upstream.translation.sampling import extra


async def embed(request: EmbedRequest, connection: Connection, upstream: Upstream) -> EmbedResponse:
    _check(request, upstream)
    texts = [item.text for item in request.inputs]
    body = {"model": upstream.listed.id, "input": texts} | _further_fields(request, upstream.engine)
    if upstream.engine is OLLAMA:
        whole = body | {"truncate": False}
        reply = (await connection.call(Embedded, "../api/embed", whole)).vectors()
    else:
        reply = await connection.call(Vectors, "embeddings", body)
    vectors = [entry.embedding for entry in sorted(reply.data, key=lambda entry: entry.index)]
    if len(vectors) != len(texts):
        raise broken(f"{connection.name} gave {len(vectors)} embeddings for {len(texts)} inputs")
    check_shape(request, len(vectors[0]))
    if request.HasField("dimensions"):  # here, since some servers ignore the field
        vectors = [_shortened(vector, request) for vector in vectors]
    response = EmbedResponse(prompt_tokens=reply.usage.prompt_tokens, model=upstream.info.names[0])
    for vector in vectors:
        response.embeddings.add(values=vector)
    return response


def _check(request: EmbedRequest, upstream: Upstream) -> None:
    check_known_fields(request, "request")
    if CAPABILITY_EMBED not in upstream.info.capabilities:
        problem = f"{upstream.info.names[0]} gives no embeddings: its upstream server has none"
        raise invalid("model", problem, Reason.UNSUPPORTED_OPERATION)
    check_count(request)
    if request.truncate:
        raise unsupported("truncate")
    if request.prompt_name or request.input_type:
        field = "prompt_name" if request.prompt_name else "input_type"
        raise unsupported(field, "put the model's prompt before each text yourself")
    if any(item.HasField("token_ids") for item in request.inputs):
        hint = "With LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
        raise unsupported("inputs", f"it must be text, not token ids. {hint}")
    for index, item in enumerate(request.inputs):
        if not item.text:
            raise invalid(input_field(request, index), "must not be empty")


def _further_fields(request: EmbedRequest, engine: Engine) -> Json:
    if request.unnormalized and engine.unnormalized is None:
        raise unsupported("unnormalized")
    fields = extra("add_special_tokens", False, engine) if request.no_special_tokens else {}
    return fields | (engine.unnormalized or {}) if request.unnormalized else fields


def _shortened(vector: list[float], request: EmbedRequest) -> list[float]:
    """The vector's first values, scaled back to the vector's norm."""
    dimensions = request.dimensions
    if request.unnormalized:
        return vector[:dimensions]
    scale = math.hypot(*vector) / max(math.hypot(*vector[:dimensions]), 1e-12)
    return [value * scale for value in vector[:dimensions]]
