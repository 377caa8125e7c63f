"""Resumes an answer from its text: the upstream is asked to continue what was delivered."""

import copy

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_RESUME_TEXT
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import LLAMA_CPP, NO_THINKING, Engine, Json
from tokenloom_worker.runtimes.upstream.errors import unsupported
from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.chat.turns import template_kwargs
from tokenloom_worker.text.json_text import write_json

_MAX_COUNT = 2**30  # so that a sum of counts still fits its field


def is_plain(spec: pb.GenerationSpec, upstream: Upstream) -> bool:
    """Whether text is all the state that the answer has, and the upstream can continue text.

    A grammar or a parser of calls would start again at the seam. A truncated prompt would be cut
    elsewhere, perhaps by the very text that it is to continue.
    """
    return (
        CAPABILITY_RESUME_TEXT in upstream.info.capabilities
        and (upstream.continues_messages or not spec.HasField("chat"))
        and not (spec.output_format.WhichOneof("kind") or tools.offered(spec.chat))
        and not spec.truncate_prompt_tokens
    )


def check_resume(start: pb.Start, upstream: Upstream) -> None:
    delivered = start.resume.delivered
    if not is_plain(start.spec, upstream):
        raise unsupported("resume", "without --tokenizer, only plain text is continued")
    if delivered.model_fingerprint != upstream.info.model_fingerprint:
        message = "resume is for another model_fingerprint: the upstream lists another model"
        raise Reason.FINGERPRINT_MISMATCH.error(message, "resume")
    if any(count > _MAX_COUNT for _, count in delivered.usage.ListFields()):
        raise invalid("resume", f"may count {_MAX_COUNT} tokens")


def continued_message(chat: pb.Chat, upstream: Upstream) -> pb.ChatMessage | None:
    """The message that the upstream continues, if any. llama.cpp does so without being asked."""
    unasked = upstream.engine is LLAMA_CPP and upstream.continues_messages
    if chat.messages and (chat.continue_final_message or unasked):
        return chat.messages[-1] if chat.messages[-1].role == "assistant" else None
    return None


def echo_fields(continued: pb.ChatMessage | None, engine: Engine) -> Json:
    """After the message "1", the chunk "12" is a token or an echo. Logprobs name the token."""
    one_word = continued and len(continued.content.split(maxsplit=1)) <= 1 and continued.content
    return {"logprobs": True, "top_logprobs": 1} if one_word and engine.echoes_continued else {}


def remainder(start: pb.Start, resolved: pb.Parameters, upstream: Upstream) -> pb.GenerationSpec:
    """The spec whose answer is the rest of the delivered answer."""
    spec, delivered = copy.deepcopy(start.spec), start.resume.delivered
    used = delivered.usage.completion_tokens
    if (limit := _token_limit(spec, resolved, upstream.engine)) is not None:
        spec.parameters.max_tokens = max(1, limit - used)
    if spec.parameters.min_tokens:
        least = resolved.min_tokens if limit is None else min(resolved.min_tokens, limit)
        spec.parameters.min_tokens = max(0, least - used)
    if spec.HasField("chat"):
        _prefill(spec.chat, delivered, upstream)
    else:
        spec.prompt += delivered.text
    return spec


def reached_end(start: pb.Start, resolved: pb.Parameters, engine: Engine) -> pb.Finished | None:
    """For an answer that was whole when its worker was lost."""
    delivered = start.resume.delivered
    used, limit = delivered.usage.completion_tokens, _token_limit(start.spec, resolved, engine)
    if resolved.include_stop_text and used >= resolved.min_tokens:
        for stop in filter(delivered.text.endswith, resolved.stop):
            return ended_as_delivered(delivered, stop)
    return ended_as_delivered(delivered) if limit is not None and used >= limit else None


def ended_as_delivered(delivered: pb.DeliveredText, stop: str = "") -> pb.Finished:
    reason = pb.FINISH_REASON_STOP_STRING if stop else pb.FINISH_REASON_LENGTH
    return pb.Finished(reason=reason, stop=stop, usage=delivered.usage, inexact=True)


def total_usage(earlier: pb.Usage, later: pb.Usage) -> pb.Usage:
    """The later request had the earlier tokens in its prompt."""
    return pb.Usage(
        prompt_tokens=earlier.prompt_tokens
        or max(0, later.prompt_tokens - earlier.completion_tokens),
        completion_tokens=earlier.completion_tokens + later.completion_tokens,
        cached_tokens=earlier.cached_tokens,
        reasoning_tokens=earlier.reasoning_tokens,
    )


def withheld_space(delivered: pb.DeliveredText, engine: Engine) -> str:
    """A template may or may not trim a message. So we trim it, and know what the model saw."""
    return delivered.text[len(delivered.text.rstrip()) :] if engine.trims_continued else ""


def _token_limit(spec: pb.GenerationSpec, resolved: pb.Parameters, engine: Engine) -> int | None:
    if resolved.HasField("max_tokens"):
        return resolved.max_tokens
    return None if spec.HasField("chat") else engine.completion_tokens


def _prefill(chat: pb.Chat, delivered: pb.DeliveredText, upstream: Upstream) -> None:
    if text := delivered.text.removesuffix(withheld_space(delivered, upstream.engine)):
        message = continued_message(chat, upstream) or chat.messages.add(role="assistant")
        message.content += text
        message.reasoning += delivered.reasoning
        chat.continue_final_message = True
    # Thinking is over, and a template must not open a block around the text. Older builds of
    # llama.cpp refuse to continue any message while thinking is on.
    if delivered.reasoning or upstream.engine is LLAMA_CPP:
        chat.chat_template_kwargs = write_json(template_kwargs(chat) | NO_THINKING)
        chat.ClearField("reasoning_effort")
        chat.ClearField("reasoning_budget")


class Seam:
    """Takes off the start of the upstream's answer whatever the reader already has."""

    def __init__(self, echoed: pb.ChatMessage | None, withheld_space: str) -> None:
        """`echoed` is a continued message that the first chunk may repeat."""
        self._echo = echoed.content if echoed else ""
        self._echoed_reasoning = echoed.reasoning.strip() if echoed else ""
        self._space = withheld_space

    def new_reasoning(self, reasoning: str) -> str:
        if reasoning and (echo := self._echoed_reasoning):
            self._echoed_reasoning = ""
            if reasoning.lstrip().startswith(echo):
                return reasoning.lstrip().removeprefix(echo).lstrip()
        return reasoning

    def new_text(self, text: str, tokens: str = "") -> str:
        """`tokens` is the text of the chunk's own tokens, if the upstream has told it."""
        if text and text == tokens:
            self._echo = ""
        if text and self._echo:
            text = self._without_echo(text)
        if text and self._space:
            pairs = enumerate(zip(text, self._space, strict=False))
            same = next((i for i, (a, b) in pairs if a != b), min(len(text), len(self._space)))
            text, self._space = text[same:], self._space[same:]
            if text and self._space:  # the model chose otherwise, and the words are apart already
                text, self._space = text.lstrip(" "), ""
        return text

    def _without_echo(self, text: str) -> str:
        echo, self._echo = self._echo, ""
        if text.startswith(echo):
            return text.removeprefix(echo)
        if not (words := echo.strip()) or not text.lstrip().startswith(words):
            return text
        self._space = echo[len(echo.rstrip()) :]  # the upstream's parser has trimmed its echo
        return text.lstrip().removeprefix(words)
