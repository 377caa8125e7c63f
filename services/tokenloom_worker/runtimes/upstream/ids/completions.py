"""vLLM and SGLang, which take and give token ids on OpenAI's route for completions."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import zip_longest

from pydantic import Field

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_service.sse import DONE
from tokenloom_worker.runtimes.upstream.connection import parse
from tokenloom_worker.runtimes.upstream.engines import Json
from tokenloom_worker.runtimes.upstream.errors import Refusal
from tokenloom_worker.runtimes.upstream.ids.dialect import (
    Dialect,
    DrawnToken,
    DrawRequest,
    Step,
    events_of,
)
from tokenloom_worker.runtimes.upstream.translation.replies import Count, Logprobs, Reply, Usage

_CANDIDATES = 20  # vLLM's default --max-logprobs


class _Choice(Reply):
    token_ids: list[Count] = Field(default_factory=list)
    logprobs: Logprobs | None = None
    finish_reason: str = ""


class _Chunk(Reply):
    choices: list[_Choice]  # an error event has none
    usage: Usage | None = None


class _Tokens(Reply):
    tokens: list[Count]


class _Decoded(Reply):
    prompt: str = ""  # vLLM's
    text: str = ""  # SGLang's


class Completions(Dialect):
    async def draw(self, request: DrawRequest) -> AsyncGenerator[Step]:
        last: list[DrawnToken] | None = None  # held back until the usage, which follows at once
        cached = None
        async with (
            self._connection.open("completions", self._body(request)) as content,
            aclosing(events_of(content.iter_any())) as events,
        ):
            async for event in events:
                if event == DONE:
                    break
                chunk = _read(event)
                if chunk.usage and (details := chunk.usage.prompt_tokens_details):
                    cached = details.cached_tokens
                for choice in chunk.choices:
                    if choice.finish_reason in ("abort", "error"):
                        raise Refusal(f"it ended the answer with the reason {choice.finish_reason}")
                    if choice.finish_reason:
                        last = list(self._drawn(choice, request))
                    elif choice.token_ids:
                        yield Step(list(self._drawn(choice, request)))
            if last is None:
                raise Refusal("its stream ended with no finish reason")
        yield Step(last, cached)

    async def encode(self, text: str) -> list[int]:
        body = self._model | {"prompt": text, "add_special_tokens": False}
        return (await self._connection.call(_Tokens, "../tokenize", body)).tokens

    async def decode(self, ids: Sequence[int]) -> str:
        body = self._model | {"tokens": list(ids), "skip_special_tokens": False}
        decoded = await self._connection.call(_Decoded, "../detokenize", body)
        return decoded.prompt or decoded.text

    async def render(self, messages: list[Json]) -> str:
        body = self._model | {"messages": messages}
        return await self.decode((await self._connection.call(_Tokens, "../tokenize", body)).tokens)

    def _body(self, request: DrawRequest) -> Json:
        body = self._model | self._sampling(request)
        body |= {
            "prompt": request.context,
            "max_tokens": request.max_tokens,
            "return_token_ids": True,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body["stop_token_ids"] = list(request.ending_ids)
        if request.seeded_by_caller:  # a seed takes a request off vLLM's fastest sampler
            body["seed"] = request.seed
        if request.cache_salt:
            body["cache_salt"] = request.cache_salt
        if request.top_logprobs is not None:
            body["logprobs"] = request.top_logprobs
        return body

    def _drawn(self, choice: _Choice, request: DrawRequest) -> Iterator[DrawnToken]:
        if request.top_logprobs is None:
            yield from map(DrawnToken, choice.token_ids)
            return
        given = choice.logprobs or Logprobs()
        if len(given.token_logprobs) != len(choice.token_ids):
            raise Refusal("it did not give a logprob for each token")
        for id_, logprob, others in zip_longest(
            choice.token_ids, given.token_logprobs, given.top_logprobs[: len(choice.token_ids)]
        ):
            ranked = sorted((others or {}).items(), key=lambda item: -item[1])
            top = [self._alternative(*item) for item in ranked[: request.top_logprobs]]
            yield DrawnToken(
                id_, self._logprob(id_, float("-inf") if logprob is None else logprob, top)
            )

    def _alternative(self, name: str, logprob: float) -> pb.Logprob:
        """SGLang names an alternative only by its text."""
        ids = self._tokenizer.encode(name)
        return pb.Logprob(
            token_id=ids[0] if len(ids) == 1 else 0, token=name.encode(), logprob=logprob
        )


class Vllm(Completions):
    async def draw(self, request: DrawRequest) -> AsyncGenerator[Step]:
        try:
            async with aclosing(super().draw(request)) as steps:
                async for step in steps:
                    yield step
        except TokenloomError as error:
            refuses_bias = error.reason == Reason.UPSTREAM_REFUSED and "logit_bias" in error.message
            if not (request.banned and refuses_bias):
                raise
            async with aclosing(super().draw(await self._without_bans(request))) as steps:
                async for step in steps:
                    yield step

    async def _without_bans(self, request: DrawRequest) -> DrawRequest:
        """Under speculative decoding, vLLM refuses the logit_bias that a ban is made of."""
        free = replace(request, banned=())
        if (
            request.max_tokens > 1
        ):  # a banned token is dropped when it comes, and then redrawn alone
            return free
        async with aclosing(super().draw(replace(free, top_logprobs=_CANDIDATES))) as steps:
            scores = [drawn.logprob async for step in steps for drawn in step.tokens]
        likely = {other.token_id for score in scores if score for other in score.top}
        known = (id_ for id_ in likely.difference(request.banned) if id_ < self._tokenizer.size)
        return replace(free, allowed=sorted(known))

    def _body(self, request: DrawRequest) -> Json:
        return super()._body(request) | {"return_tokens_as_token_ids": True}

    def _restriction(self, request: DrawRequest) -> Json:
        bias = {str(id_): bias for id_, bias in request.parameters.logit_bias.items()}
        return {"allowed_token_ids": list(request.allowed)} | ({"logit_bias": bias} if bias else {})

    def _alternative(self, name: str, logprob: float) -> pb.Logprob:
        if (number := name.removeprefix("token_id:")) != name and number.isdecimal():
            return self._logprob(int(number), logprob)
        return super()._alternative(name, logprob)


class Sglang(Completions):
    # SGLang refuses a request that could come within a few tokens of the context's end, or within
    # the room that speculative decoding needs for its drafts.
    spare_context = 8 + 64


def _read(event: str) -> _Chunk:
    try:
        return parse(_Chunk, event)
    except Refusal as unreadable:
        raise Refusal(event) if '"error"' in event else unreadable from None
