"""Span attributes under OpenTelemetry's conventions for generative AI.

None holds a caller's text. So stop strings are left out, and a model is named only once served.
"""

from typing import TYPE_CHECKING

from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.embed_pb2 import EmbedResponse, ScoreRequest, ScoreResponse

if TYPE_CHECKING:
    from tokenloom_service.telemetry.traces import Attributes

_PARAMETERS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "frequency_penalty",
    "presence_penalty",
    "seed",
)
_MAX_INT = 2**63 - 1  # OTLP's, which is less than a seed's
_FINISH_REASONS = {pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_TOOL_CALLS: "tool_call"}


def of_request(start: pb.Start) -> "Attributes":
    spec = start.spec
    given = ((field.name, value) for field, value in spec.parameters.ListFields())
    numbers = {name: value for name, value in given if name in _PARAMETERS and value <= _MAX_INT}
    if "top_k" in numbers:
        numbers["top_k"] = float(numbers["top_k"])  # the conventions' type
    return {
        **_operation("chat" if spec.HasField("chat") else "text_completion"),
        **{f"gen_ai.request.{name}": value for name, value in numbers.items()},
        **({"gen_ai.request.stream": True} if start.streamed else {}),
        "gen_ai.output.type": "json" if spec.output_format.HasField("json_schema") else "text",
    }


def of_models(asked_for: str, served: str) -> "Attributes":
    return {"gen_ai.request.model": asked_for or served, "gen_ai.response.model": served}


def of_end(last: pb.Event) -> "Attributes":
    if not last.HasField("finished"):
        return {}
    finished, usage = last.finished, last.finished.usage
    counts = {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
    return {
        "gen_ai.response.finish_reasons": [_FINISH_REASONS.get(finished.reason, "stop")],
        **(counts if finished.HasField("usage") else {}),
    }


def of_embeddings(asked_for: str, response: EmbedResponse) -> "Attributes":
    return {
        **_operation("embeddings"),
        **of_models(asked_for, response.model),
        "gen_ai.usage.input_tokens": response.prompt_tokens,
        "gen_ai.embeddings.dimension.count": len(response.embeddings[0].values),
    }


def of_scores(request: ScoreRequest, response: ScoreResponse) -> "Attributes":
    return {
        **_operation("rerank" if request.queries else "classify"),
        **of_models(request.model, response.model),
        "gen_ai.usage.input_tokens": response.prompt_tokens,
    }


def _operation(name: str) -> "Attributes":
    return {"gen_ai.operation.name": name, "gen_ai.provider.name": "tokenloom"}
