"""What a response says of its settings: every field that Open Responses requires."""

from tokenloom.v1.generate_pb2 import Accepted
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.openai.formats import ResponseFormat
from tokenloom_gateway.dialects.responses import shapes
from tokenloom_gateway.dialects.responses.requests import ResponsesBody
from tokenloom_gateway.dialects.responses.tools import HostedTool

_SAMPLING_FIELDS = {"temperature", "top_p", "presence_penalty", "frequency_penalty"}


def head_of(
    id_: str, created_at: int, body: ResponsesBody, accepted: Accepted
) -> shapes.ResponseHead:
    # The sampling fields cannot be null. Where an outside engine keeps its defaults to itself,
    # they are given as neutral.
    known = body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    known |= {field.name: value for field, value in accepted.parameters.ListFields()}
    choice = body.tool_choice
    return {
        "id": id_,
        "object": "response",
        "created_at": created_at,
        "model": body.model or accepted.model,
        "instructions": body.instructions,
        "tools": [tool.model_dump() for tool in body.tools if not isinstance(tool, HostedTool)],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": _format(body.text.format), "verbosity": "medium"},
        "metadata": body.metadata,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": body.max_tool_calls,
        "temperature": known.get("temperature", 1.0),
        "top_p": known.get("top_p", 1.0),
        "presence_penalty": known.get("presence_penalty", 0.0),
        "frequency_penalty": known.get("frequency_penalty", 0.0),
        "top_logprobs": body.top_logprobs or 0,
        "prompt_cache_key": body.prompt_cache_key,
        "safety_identifier": body.safety_identifier,
        "previous_response_id": body.previous_response_id or None,
        "truncation": "disabled",
        "store": False,
        "background": False,
        "service_tier": "default",
        "error": None,
    }


def _format(given: ResponseFormat | None) -> Json:
    """TGI's kinds of format are given as the nearest of OpenAI's."""
    if given is None or given.type in ("text", "regex"):
        return {"type": "text"}
    named = given.json_schema or given
    if named.schema_ is None:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "name": named.name or "response",
        "description": None,
        "schema": named.schema_,
        "strict": bool(named.strict),
    }
