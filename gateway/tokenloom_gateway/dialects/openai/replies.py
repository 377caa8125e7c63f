"""OpenAI's JSON for errors and models."""

from collections.abc import Mapping
from typing import get_args

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.v1.model_pb2 import CAPABILITY_IMAGES, CAPABILITY_TOOLS, Capability, Model
from tokenloom_gateway.dialects.common.errors import http_status
from tokenloom_gateway.dialects.openai import shapes

PROVIDER = "tokenloom"  # chat-ui appends it to a model's name when a user picks it

_FULL_CONTEXT = "this model's maximum context length is"
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: TokenloomError) -> shapes.Error:
    status = http_status(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    too_long = error.reason == Reason.CONTEXT_LENGTH_EXCEEDED
    message = _in_openais_words(error.message) if too_long else error.message
    detail = shapes.ErrorDetail(
        message=message, type=kind, param=error.field or None, code=error.reason
    )
    return {"error": detail}


def _in_openais_words(too_long: str) -> str:
    """LiteLLM and others know a full context by these words, and not by the error's code."""
    message = too_long.replace("the model's maximum context length is", _FULL_CONTEXT)
    return message if _FULL_CONTEXT in message.lower() else f"{message} ({_FULL_CONTEXT} exceeded)"


def model_entry(name: str, model: Model, headers: Mapping[str, str]) -> shapes.ModelEntry:
    provider = {
        "provider": PROVIDER,
        "context_length": model.context_length or None,
        "supports_tools": CAPABILITY_TOOLS in model.capabilities,
    }
    sees = CAPABILITY_IMAGES in model.capabilities
    entry: shapes.ModelEntry = {
        "id": name,
        "object": "model",
        "created": model.load_time.seconds,
        "owned_by": "tokenloom",
        "root": model.names[0],
        "max_model_len": model.context_length or None,
        "parent": model.parent or None,
        "permission": [],
        "providers": [provider],
        "architecture": {"input_modalities": ["text", "image"] if sees else ["text"]},
        "capabilities": [
            name
            for name in get_args(shapes.Capability)
            if Capability.Value(f"CAPABILITY_{name.upper()}") in model.capabilities
        ],
        "type": "model",
        "display_name": name,
        "created_at": model.load_time.ToJsonString(),
        "lifecycle": "active",
        "max_input_tokens": model.context_length or None,
    }
    if "anthropic-version" in headers:  # these clients expect an object of another shape there
        del entry["capabilities"]
    return entry
