"""Reads what servers send: streamed answers, and errors in their various shapes."""

import json
import time
from collections.abc import AsyncIterable
from dataclasses import dataclass, field
from typing import Any

from tokenloom_service.sse import DONE, NotAStream, StreamError, read_events

_MAX_QUOTE_CHARACTERS = 300


class BadReply(Exception):
    """The message says what is wrong with the reply."""


@dataclass
class Answer:
    sent_at: float
    arrivals: list[float] = field(default_factory=list)  # of the events that had text
    finish_reason: str | None = None
    prompt_tokens: int | None = None  # both counts are from the server's usage
    completion_tokens: int | None = None


async def read_answer(pieces: AsyncIterable[bytes], sent_at: float) -> Answer:
    answer, events, done = Answer(sent_at), 0, False
    try:
        async for data in read_events(pieces):
            if data == DONE:
                done = True
            else:
                events += 1
                _record(data, answer)
    except StreamError as error:
        raise BadReply(f"error in mid-stream: {error_message(str(error))}") from error
    except NotAStream:
        events = 0
    if not events:
        raise BadReply("the reply is not a stream of events")
    if not (done or answer.finish_reason):  # not every server sends both
        raise BadReply("the stream was cut short")
    return answer


def _record(data: str, answer: Answer) -> None:
    try:
        _record_chunk(json.loads(data), data, answer)
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise BadReply(f"unreadable event: {error_message(data)}") from error


def _record_chunk(event: Any, data: str, answer: Answer) -> None:
    if event.get("error") or event.get("error_code") or event.get("object") == "error":
        raise BadReply(f"error in mid-stream: {error_message(data)}")
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        thought = delta.get("reasoning_content") or delta.get("reasoning")
        if choice.get("text") or delta.get("content") or thought or delta.get("tool_calls"):
            answer.arrivals.append(time.perf_counter())
        answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
        if answer.finish_reason in ("error", "abort"):
            raise BadReply(f"error in mid-stream: the finish reason is {answer.finish_reason}")
    usage = event.get("usage") or {}
    if usage.get("completion_tokens"):
        answer.completion_tokens = int(usage["completion_tokens"])
        answer.prompt_tokens = int(usage.get("prompt_tokens") or 0) or None


def error_message(text: str) -> str:
    """The sentence inside an error's JSON, or else the start of the text."""
    try:
        inner = json.loads(text)
    except ValueError:
        inner = text
    while isinstance(inner, dict):
        inner = next(filter(None, map(inner.get, ("error", "detail", "message", "text"))), text)
    return one_line(str(inner))[:_MAX_QUOTE_CHARACTERS]


def one_line(text: str) -> str:
    """Without line breaks, and without the control characters that a terminal would obey."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
