"""The JSON that the Anthropic routes send."""

import re
from collections.abc import AsyncGenerator, Callable
from typing import Any

from pydantic_core import from_json, to_jsonable_python

from tokenloom import Result, TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.v1.generate_pb2 import Usage
from tokenloom_gateway.dialects.anthropic import shapes
from tokenloom_gateway.dialects.common import sse
from tokenloom_gateway.dialects.common.blocks import Block, Step, steps
from tokenloom_gateway.dialects.common.choices import Choices
from tokenloom_gateway.dialects.common.errors import http_status
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.limits.answers import ReplyBudget

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_TOKEN_COUNTS = re.compile(r" (\d+) tokens, and the model's maximum context length is (\d+)")
_STOP_REASONS: dict[str, shapes.StopReason] = {
    "length": "max_tokens",
    "stop_string": "stop_sequence",
    "tool_calls": "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: TokenloomError) -> shapes.Error:
    status = http_status(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    too_long = error.reason == Reason.CONTEXT_LENGTH_EXCEEDED
    message = _in_anthropics_words(error.message) if too_long else error.message
    return {"type": "error", "error": {"type": kind, "message": message, "code": error.reason}}


def _in_anthropics_words(too_long: str) -> str:
    """By these words and counts, Claude Code knows to compact and LiteLLM picks its exception."""
    counts = _TOKEN_COUNTS.search(too_long)
    excess = f": {counts[1]} tokens > {counts[2]} maximum" if counts else ""
    return f"prompt is too long{excess} ({too_long})"


class MessageReply:
    def __init__(
        self,
        choices: Choices,
        key: str,
        model: str | None,
        shows_thinking: bool,
        counts_cache: bool,
    ) -> None:
        self._counts_cache = counts_cache
        self._shows_thinking = shows_thinking
        self.choices = choices
        self._generation = choices.generations[0]
        self._head: shapes.MessageHead = {
            "id": f"msg_{key}",
            "type": "message",
            "role": "assistant",
            "model": model or self._generation.accepted.model,
        }

    async def whole(self) -> shapes.Message:
        with self._generation as generation:
            all_steps = steps(generation, self._shows_thinking, ReplyBudget())
            content = [_block(step.block) async for step in all_steps if step.action == "close"]
            result = await generation.result()
        return {
            **self._head,
            "content": content,
            "stop_reason": _stop_reason(result),
            "stop_sequence": result.stop or None,
            "usage": self._usage(result.usage),
        }

    async def events(self) -> AsyncGenerator[bytes]:
        yield sse.named_event({"type": "message_start", "message": self._empty()})
        try:
            async for step in steps(self._generation, self._shows_thinking, keeps=False):
                if step.action == "open":
                    growth = _growth_template(step.block)
                yield growth(step.piece) if step.action == "grow" else _encoded(step)
        except TokenloomError as error:
            yield sse.named_event(error_body(error))
            return
        result = await self._generation.result()
        ending = {"stop_reason": _stop_reason(result), "stop_sequence": result.stop or None}
        yield sse.named_event(
            {"type": "message_delta", "delta": ending, "usage": self._usage(result.usage)}
        )
        yield sse.named_event({"type": "message_stop"})

    def _empty(self) -> Json:
        accepted = self._generation.accepted
        so_far = Usage(
            prompt_tokens=len(accepted.prompt_token_ids), cached_tokens=accepted.cached_tokens
        )
        return {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(so_far),
        }

    def _usage(self, usage: Usage) -> shapes.Usage:
        """Clients add the three counts of input up."""
        cached = min(usage.cached_tokens, usage.prompt_tokens) if self._counts_cache else 0
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,  # caching costs nothing more
            "output_tokens": usage.completion_tokens,
        }


def _growth_template(block: Block) -> Callable[[str], bytes]:
    return sse.template(lambda piece: _encoded(Step("grow", block, piece)))


def _encoded(step: Step) -> bytes:
    return sse.named_event({"index": step.block.index, **_event(step)})


def _event(step: Step) -> Json:
    if step.action == "open":
        return {"type": "content_block_start", "content_block": _block(step.block)}
    if step.action == "close":
        return {"type": "content_block_stop"}
    kind, key = _DELTAS[step.block.kind]
    return {"type": "content_block_delta", "delta": {"type": kind, key: step.piece}}


def _block(block: Block) -> shapes.ContentBlock:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.content, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.content}
    call, arguments = block.call, _arguments(block.content)
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _arguments(text: str) -> Any:
    """Parses as much as there is, since max_tokens may have cut the arguments short."""
    try:
        return to_jsonable_python(from_json(text, allow_partial=True), inf_nan_mode="null")
    except ValueError:  # nothing yet, or nested without end
        return {}


def _stop_reason(result: Result) -> shapes.StopReason:
    return _STOP_REASONS.get(result.finish_reason, "end_turn")
