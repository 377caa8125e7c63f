"""The replies of /v1/chat/completions and /v1/completions, whole or streamed."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing

from tokenloom import Move, Result, TokenloomError
from tokenloom.v1.generate_pb2 import Delta, ToolCall
from tokenloom_gateway.dialects.common import moves, sse
from tokenloom_gateway.dialects.common.choices import Choices
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.openai import shapes
from tokenloom_gateway.dialects.openai.chats import ChatBody
from tokenloom_gateway.dialects.openai.logprobs import (
    CompletionLogprobs,
    chat_entries,
    long_chat_entries,
)
from tokenloom_gateway.dialects.openai.replies import error_body
from tokenloom_gateway.dialects.openai.requests import GenerationBody
from tokenloom_gateway.limits.answers import Recording
from tokenloom_gateway.limits.json_output import Item, LongList, LongText
from tokenloom_gateway.request_state import RequestState

DONE = b"data: [DONE]\n\n"

_IDS_PER_BATCH = 8192
_FINISH_REASONS: dict[str, shapes.FinishReason] = {"length": "length", "tool_calls": "tool_calls"}


class _Reply(ABC):
    id_prefix: str
    chunk_object: str
    tells_moves = True  # each on a chunk of the choice that moved

    def __init__(self, choices: Choices, body: GenerationBody, state: RequestState) -> None:
        accepted = choices.generations[0].accepted
        self.choices = choices
        self.body = body
        self.state = state
        self._has_ids = all(g.accepted.prompt_token_ids for g in choices.generations)
        self._sends_ids = body.return_token_ids and self._has_ids
        self._id = f"{self.id_prefix}-{state.reply_key}"
        self._stamp: shapes.Stamp = {
            "created": state.created_at,
            "model": body.model or accepted.model,
            "system_fingerprint": f"{accepted.model_fingerprint[:8]}-{accepted.numerics_id[:8]}",
        }

    def ignored(self) -> Iterator[str]:
        """What needs the token ids that an upstream server does not tell."""
        if self.body.return_token_ids and not self._has_ids:
            yield "return_token_ids"
        if self.body.streams_usage and not self._has_ids:
            yield "stream_options.continuous_usage_stats"

    def _prompt_ids(self, index: int) -> Sequence[int]:
        return self.choices.generations[index].accepted.prompt_token_ids

    def _first_fields(self) -> Json:
        """What only a stream's first chunk has, beside its choices."""
        return {}

    @abstractmethod
    def _opening(self, index: int) -> Json | None: ...

    @abstractmethod
    def _piece(self, index: int, delta: Delta) -> Json: ...

    async def _recorded(
        self, choice: Callable[[int, Recording, Result], Item]
    ) -> tuple[LongList[Item], shapes.Usage | None]:
        """Reads every choice to its end. Returns the choices, as `choice` makes them, and usage."""
        recordings = self.choices.record(self.body.wants_logprobs or self._sends_ids)
        results = await self.choices.results()
        choices = LongList(lambda: map(choice, itertools.count(), recordings, results), batch=1)
        return choices, self._usage(results)

    async def events(self) -> AsyncGenerator[bytes]:
        include_usage = self.body.stream_options.include_usage
        head: Json = {"id": self._id, "object": self.chunk_object, **self._stamp}
        head |= {"usage": None} if include_usage else {}
        results: dict[int, Result] = {}
        untold_moves: dict[int, Move] = {}
        counts_tokens = self.body.streams_usage and self._has_ids
        tokens = [0] * len(self.choices.generations)

        def chunk(index: int, content: Json, result: Result | None = None, **more: object) -> bytes:
            reason = result and _finish_reason(result)
            choice = {"index": index, "logprobs": None, **content, "finish_reason": reason}
            data = head | {"choices": [choice], **more}
            if counts_tokens:
                data["usage"] = _running_usage(len(self._prompt_ids(index)), tokens[index])
            if move := untold_moves.pop(index, None):
                data[moves.FIELD] = moves.describe(move)
            return sse.event(data)

        def text_template(index: int) -> Callable[[str], bytes]:
            return sse.template(lambda text: chunk(index, self._piece(index, Delta(text=text))))

        text_chunks = list(map(text_template, range(len(self.choices.generations))))
        for index in range(len(self.choices.generations)):
            if opening := self._opening(index):
                yield chunk(index, opening, None, **({} if index else self._first_fields()))
        try:
            async with aclosing(self.choices.pieces()) as pieces:
                async for index, piece in pieces:
                    if isinstance(piece, Delta) and (self._sends_ids or counts_tokens):
                        tokens[index] += len(piece.token_ids)
                        ids = {"token_ids": piece.token_ids[:]} if self._sends_ids else {}
                        yield chunk(index, self._piece(index, piece) | ids)
                    elif isinstance(piece, Delta):
                        if _is_plain_text(piece) and not untold_moves:
                            yield text_chunks[index](piece.text)
                        elif any((content := self._piece(index, piece)).values()):
                            yield chunk(index, content)
                    elif isinstance(piece, Move):
                        untold_moves[index] = piece
                    else:
                        results[index] = piece
                        yield chunk(index, self._piece(index, Delta()), piece)
        except TokenloomError as error:
            yield sse.event(error_body(error))  # and no [DONE], which would say that all is well
            return
        if include_usage and (usage := self._usage([results[i] for i in sorted(results)])):
            yield sse.event(head | {"choices": [], "usage": usage})
        yield DONE

    def _usage(self, results: Sequence[Result]) -> shapes.Usage | None:
        if not all(result.usage.ByteSize() for result in results):  # an upstream told no counts
            return None
        prompts = [result.usage for result in results[:: self.body.n]]  # each counts once
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(result.usage.completion_tokens for result in results)
        reasoning_tokens = sum(result.usage.reasoning_tokens for result in results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }


class ChatReply(_Reply):
    id_prefix, chunk_object = "chatcmpl", "chat.completion.chunk"
    body: ChatBody

    async def whole(self) -> shapes.ChatCompletion:
        choices, usage = await self._recorded(self._whole_choice)
        reply = shapes.ChatCompletion(
            id=self._id,
            object="chat.completion",
            **self._stamp,  # type: ignore[typeddict-item]  # mypy looks in it for optional keys
            choices=choices,
            usage=usage,
        )
        if self._sends_ids:
            reply["prompt_token_ids"] = LongList(lambda: self._prompt_ids(0), _IDS_PER_BATCH)
        return reply

    def _whole_choice(self, index: int, recording: Recording, result: Result) -> shapes.ChatChoice:
        logprobs: shapes.ChatLogprobs | None = None
        if any(delta.logprobs for delta in recording.deltas):
            logprobs = {"content": long_chat_entries(recording.deltas), "refusal": None}
        choice: shapes.ChatChoice = {
            "index": index,
            "logprobs": logprobs,
            "message": _answer(recording.text.whole(), self.body.shows_reasoning),
            "finish_reason": _finish_reason(result),
        }
        if self._sends_ids:
            choice["token_ids"] = LongList(recording.deltas.token_ids, _IDS_PER_BATCH)
        return choice

    def _first_fields(self) -> Json:
        return {"prompt_token_ids": self._prompt_ids(0)[:]} if self._sends_ids else {}

    def _opening(self, index: int) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}}

    def _piece(self, index: int, delta: Delta) -> Json:
        piece: Json = {"delta": _message_parts(delta, self.body.shows_reasoning)}
        if delta.logprobs:
            piece["logprobs"] = {"content": chat_entries(delta.logprobs), "refusal": None}
        return piece


class CompletionReply(_Reply):
    id_prefix, chunk_object = "cmpl", "text_completion"

    def __init__(
        self, choices: Choices, body: GenerationBody, state: RequestState, echoes: Sequence[str]
    ) -> None:
        """`echoes` has the text that goes before each prompt's answers."""
        super().__init__(choices, body, state)
        self._echoes = [echo for echo in echoes for _ in range(body.n)]
        encoded = [(echo.encode(), len(echo)) for echo in echoes]
        self._logprobs = [CompletionLogprobs(*echo) for echo in encoded for _ in range(body.n)]

    async def whole(self) -> shapes.Completion:
        choices, usage = await self._recorded(self._whole_choice)
        return shapes.Completion(
            id=self._id, object="text_completion", **self._stamp, choices=choices, usage=usage
        )

    def _whole_choice(self, index: int, recording: Recording, result: Result) -> shapes.TextChoice:
        text = recording.text.whole().text
        scored = recording.prompt_deltas or any(delta.logprobs for delta in recording.deltas)
        choice: shapes.TextChoice = {
            "index": index,
            "logprobs": self._logprobs[index].of_whole(recording, text) if scored else None,
            "text": LongText(self._echoes[index] + text),
            "finish_reason": _finish_reason(result),
        }
        if self._sends_ids:
            choice["prompt_token_ids"] = LongList(lambda: self._prompt_ids(index), _IDS_PER_BATCH)
            choice["token_ids"] = LongList(recording.deltas.token_ids, _IDS_PER_BATCH)
        return choice

    def _opening(self, index: int) -> Json | None:
        if self._sends_ids:
            return {"text": self._echoes[index], "prompt_token_ids": self._prompt_ids(index)[:]}
        return {"text": self._echoes[index]} if self._echoes[index] else None

    def _piece(self, index: int, delta: Delta) -> Json:
        if not (delta.logprobs or delta.prompt_logprobs):
            return {"text": delta.text}
        logprobs = self._logprobs[index].of(delta.prompt_logprobs, delta.logprobs, delta.text)
        return {"text": delta.text, "logprobs": logprobs}


def _is_plain_text(delta: Delta) -> bool:
    more = delta.reasoning or delta.tool_calls or delta.logprobs or delta.prompt_logprobs
    return bool(delta.text) and not more


def _running_usage(prompt_tokens: int, completion_tokens: int) -> Json:
    """Of one choice, as vLLM gives it."""
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return counts | {"total_tokens": prompt_tokens + completion_tokens}


def _answer(whole: Delta, with_reasoning: bool) -> shapes.Answer:
    silent = whole.tool_calls and not whole.text
    answer = shapes.Answer(role="assistant", content=None if silent else whole.text)
    if whole.reasoning and with_reasoning:
        answer["reasoning_content"] = answer["reasoning"] = whole.reasoning
    if whole.tool_calls:
        answer["tool_calls"] = list(map(_call, whole.tool_calls))
    return answer


def _message_parts(delta: Delta, with_reasoning: bool) -> Json:
    calls = [_call(call) if call.id else _more_arguments(call) for call in delta.tool_calls]
    names = ("reasoning_content", "reasoning") if with_reasoning else ()
    parts = {"content": delta.text, **dict.fromkeys(names, delta.reasoning), "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}


def _call(call: ToolCall) -> shapes.ToolCall:
    return {
        "index": call.index,
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _more_arguments(call: ToolCall) -> Json:
    return {"index": call.index, "function": {"arguments": call.arguments}}


def _finish_reason(result: Result) -> shapes.FinishReason:
    return _FINISH_REASONS.get(result.finish_reason, "stop")
