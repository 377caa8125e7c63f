"""The JSON that TGI's routes send."""

import time
from collections.abc import AsyncGenerator, Callable

from tokenloom import AsyncGeneration, Result, TokenloomError
from tokenloom.internal.deltas import JoinedText
from tokenloom.v1.generate_pb2 import Delta, Logprob
from tokenloom.v1.model_pb2 import Span, TokenizeResponse
from tokenloom_gateway.dialects.common import sse
from tokenloom_gateway.dialects.common.choices import Choices
from tokenloom_gateway.dialects.common.errors import http_status
from tokenloom_gateway.dialects.common.requests.fields import IMPOSSIBLE_LOGPROB, Json
from tokenloom_gateway.dialects.tgi import shapes
from tokenloom_gateway.dialects.tgi.requests import GenerateParameters
from tokenloom_gateway.limits.answers import Recording
from tokenloom_gateway.limits.json_output import Item, LongList, LongText

_FINISH_REASONS: dict[str, shapes.FinishReason] = {
    "length": "length",
    "stop_string": "stop_sequence",
}


def error_body(error: TokenloomError) -> shapes.Error:
    status = error_status(error)
    kind, lead = {
        422: ("validation", "Input validation error: "),
        424: ("generation", "Request failed during generation: "),
        429: ("overloaded", "Model is overloaded: "),
    }.get(status, (error.reason, ""))
    return {"error": lead + error.message, "error_type": kind}


def error_status(error: TokenloomError) -> int:
    # Never 503: @huggingface/inference takes it for an empty answer, or retries without end.
    status = http_status(error)
    return 422 if status == 400 else 424 if status >= 500 else status


def tokens_with_offsets(response: TokenizeResponse) -> LongList[shapes.PlacedToken]:
    text = response.text.encode()

    def placed(id_: int, span: Span) -> shapes.PlacedToken:
        spelt = text[span.start : span.end].decode(errors="replace")
        return {"id": id_, "text": spelt, "start": span.start, "stop": span.end}

    return LongList(lambda: map(placed, response.token_ids, response.spans), batch=1024)


class GenerateReply:
    """`before` goes in front of generated_text."""

    def __init__(self, choices: Choices, given: GenerateParameters, before: str) -> None:
        self.choices = choices
        self._given = given
        self._before = before
        self._accepted_at = self._first_token_at = time.monotonic()

    async def whole(
        self, started_at: float, characters: int
    ) -> tuple[shapes.Generated, dict[str, str]]:
        """The body, and its headers."""
        detailed = self._given.details or self._given.decoder_input_details
        recordings = self.choices.record(detailed)
        means = await self.choices.read(self._mean_logprob)
        ranked = sorted(range(len(means)), key=means.__getitem__, reverse=True)
        results = [await generation.result() for generation in self.choices.generations]
        (summary, best), *others = [(self._summary(i, results[i]), recordings[i]) for i in ranked]
        body = shapes.Generated(generated_text=self._text(best))
        if detailed:
            sequences = [self._other(*other) for other in others]
            details = shapes.BestDetails(
                **summary, **self._tokens(best), best_of_sequences=sequences
            )
            if not sequences:
                del details["best_of_sequences"]
            body["details"] = details
        now, tokens = time.monotonic(), summary["generated_tokens"]
        prompt_tokens = results[0].usage.prompt_tokens
        seconds = {
            "total-time": now - started_at,
            "validation-time": self._accepted_at - started_at,
            "queue-time": self._first_token_at - self._accepted_at,  # the prefill too
            "inference-time": now - self._first_token_at,
            "time-per-token": (now - self._first_token_at) / max(1, tokens - 1),
        }
        headers = {f"x-{name}": str(round(value * 1000)) for name, value in seconds.items()}
        return body, headers | {
            "x-compute-time": f"{now - started_at:.6f}",
            "x-compute-characters": str(characters),
            "x-prompt-tokens": str(prompt_tokens),
            "x-generated-tokens": str(tokens),
        }

    async def events(self) -> AsyncGenerator[bytes]:
        generation, index = self.choices.generations[0], 0
        self.choices.keep(JoinedText)  # the last event repeats the text
        try:
            async for delta in generation:
                index += 1
                event: Json = {
                    "index": index,
                    "token": _token(delta),
                    "generated_text": None,
                    "details": None,
                }
                event |= {"top_tokens": top} if (top := _top_tokens(delta)) else {}
                if delta.last:
                    # An old chat-ui overwrites the user's message if a stream has only one event.
                    if index == 1 and not self._given.details:
                        blank = {**_token(delta), "text": "", "special": False}
                        yield sse.event(event | {"index": 0, "token": blank})
                    event |= self._ending(await generation.result())
                yield sse.event(event)
        except TokenloomError as error:
            yield sse.event(error_body(error))

    def _ending(self, result: Result) -> Json:
        details = {**self._summary(0, result), "input_length": result.usage.prompt_tokens}
        text = self._before + result.text
        return {"generated_text": text, "details": details if self._given.details else None}

    async def _mean_logprob(self, generation: AsyncGeneration) -> float:
        """Reads the generation to its end."""
        total, count, first = 0.0, 0, generation is self.choices.generations[0]
        async for delta in generation:
            if first and _has_token(delta):
                self._first_token_at, first = time.monotonic(), False
            if delta.logprobs and (logprob := _value(delta.logprobs[0])) is not None:
                total, count = total + logprob, count + 1
        return total / count if count else IMPOSSIBLE_LOGPROB

    def _text(self, recording: Recording) -> LongText:
        return LongText(self._before + recording.text.whole().text)

    def _other(self, summary: shapes.Summary, recording: Recording) -> shapes.OtherSequence:
        return {**summary, "generated_text": self._text(recording), **self._tokens(recording)}

    def _tokens(self, recording: Recording) -> shapes.TokenLists:
        def each_token(shape: Callable[[Delta], Item]) -> LongList[Item]:
            return LongList(lambda: map(shape, filter(_has_token, recording.deltas)), batch=64)

        prefill = LongList(lambda: map(_entry, recording.prompt_logprobs()), batch=256)
        lists = shapes.TokenLists(prefill=prefill, tokens=each_token(_token))
        if self._given.top_n_tokens:
            lists["top_tokens"] = each_token(_top_tokens)
        return lists

    def _summary(self, index: int, result: Result) -> shapes.Summary:
        parameters = self.choices.generations[index].accepted.parameters
        return {
            "finish_reason": _FINISH_REASONS.get(result.finish_reason, "eos_token"),
            "generated_tokens": result.usage.completion_tokens,
            "seed": parameters.seed
            if self._given.samples and parameters.HasField("seed")
            else None,
        }


def _token(delta: Delta) -> shapes.Token:
    """A token's text is what the token released, so that the texts join up to whole characters."""
    if not delta.logprobs:  # from an upstream server, whose last delta may hold nothing at all
        id_, special = next(iter(delta.token_ids), 0), not (delta.text or delta.token_ids)
        return {"id": id_, "text": delta.text, "logprob": None, "special": special}
    token = delta.logprobs[0]
    text = _spelt(token) if token.control else delta.text
    return {"id": token.token_id, "text": text, "logprob": _value(token), "special": token.control}


def _top_tokens(delta: Delta) -> list[shapes.Token]:
    top = delta.logprobs[0].top if delta.logprobs else ()
    return [{**_entry(token), "special": token.control} for token in top]


def _has_token(delta: Delta) -> bool:
    return bool(delta.token_ids or delta.logprobs or delta.text)


def _entry(token: Logprob) -> shapes.InputToken:
    return {"id": token.token_id, "text": _spelt(token), "logprob": _value(token)}


def _spelt(token: Logprob) -> str:
    return token.token.decode(errors="replace")


def _value(token: Logprob) -> float | None:
    return max(token.logprob, IMPOSSIBLE_LOGPROB) if token.HasField("logprob") else None
