"""llama.cpp's own route, /completion, which is awkward about tokens that hold part of a character.

It streams no event for a token that leaves a character unfinished. It answers HTTP 500 if what it
has generated is not UTF-8, as when an answer goes on from the middle of a character.
"""

import math
import random
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pydantic import Field

from tokenloom import TokenloomError
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.runtimes.upstream.connection import Connection, parse
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import Json
from tokenloom_worker.runtimes.upstream.errors import Refusal, broken
from tokenloom_worker.runtimes.upstream.ids.dialect import (
    Dialect,
    DrawnToken,
    DrawRequest,
    Step,
    events_of,
)
from tokenloom_worker.runtimes.upstream.ids.fragments import Fragments
from tokenloom_worker.runtimes.upstream.translation.replies import Count, LlamaPrompt, Reply
from tokenloom_worker.text.tokenizer import Tokenizer

_NOT_UTF8 = re.compile("Failed to parse input|output that does not match the expected")  # by build
_CANDIDATES = 64
_MAX_RELEASE_SECONDS = 1
# Of the last event, which would otherwise repeat the prompt and all settings.
_LAST_FIELDS = ["tokens", "stop", "tokens_predicted", "timings", "completion_probabilities"]


class _Score(Reply):
    id: Count
    logprob: float = -math.inf  # which JSON turns into null
    top_logprobs: list["_Score"] = Field(default_factory=list)


class _Timings(Reply):
    cache_n: Count = 0
    prompt_ms: float = 0
    predicted_n: Count = 0
    predicted_per_token_ms: float = 0


class _Event(Reply):
    content: str = ""
    tokens: list[Count] = Field(default_factory=list)
    stop: bool = False
    tokens_predicted: Count = 0
    timings: _Timings = Field(default_factory=_Timings)
    completion_probabilities: list[_Score] = Field(default_factory=list)
    error: Any = None


class LlamaCpp(Dialect):
    needs_test_request = False  # a test request would queue behind whole answers

    def __init__(self, connection: Connection, upstream: Upstream, tokenizer: Tokenizer) -> None:
        super().__init__(connection, upstream, tokenizer)
        self._fragments = Fragments(tokenizer)

    async def draw(self, request: DrawRequest) -> AsyncGenerator[Step]:
        if self._fragments.ends_inside_a_character(request.context):
            yield await self._sample_locally(request)
            return
        drew = False
        try:
            if request.max_tokens > 1:
                async with aclosing(self._stream(request)) as steps:
                    async for step in steps:
                        drew |= bool(step.tokens)
                        yield step
            if not drew:
                yield await self._draw_one(request)
        except TokenloomError as error:
            if not _NOT_UTF8.search(error.message):
                raise
            if not drew:
                yield await self._sample_locally(request)

    async def encode(self, text: str) -> list[int]:
        return (await self._call("tokenize", {"content": text, "add_special": False})).tokens

    async def decode(self, ids: Sequence[int]) -> str:
        return (await self._call("detokenize", {"tokens": list(ids)})).content

    async def render(self, messages: list[Json]) -> str:
        body = self._model | {"messages": messages}
        return (await self._connection.call(LlamaPrompt, "../apply-template", body)).prompt

    async def _stream(self, request: DrawRequest) -> AsyncGenerator[Step]:
        """Ends early at tokens that were not streamed and cannot be worked out."""
        body, count = self._body(request) | {"stream": True, "timings_per_token": True}, 0
        async with (
            self._connection.open("../completion", self._model | body) as content,
            aclosing(events_of(content.iter_any())) as events,
        ):
            async for text in events:
                if (event := parse(_Event, text)).error:
                    raise Refusal(text)
                if event.stop:
                    return
                if not event.tokens:
                    continue
                unsent, count = event.tokens_predicted - count - 1, event.tokens_predicted
                before = self._fragments.before(event.tokens[0], unsent, event.content)
                if before is None:
                    return
                if (score := self._score(event, request)) and before:
                    _set_text(event.content, score)
                tokens = [*map(DrawnToken, before), DrawnToken(event.tokens[0], score)]
                yield Step(tokens, event.timings.cache_n, _release_seconds(event.timings))
            raise Refusal("its stream ended with no last event")

    async def _draw_one(self, request: DrawRequest) -> Step:
        """A reply that is not streamed lists every token."""
        event = await self._call("completion", self._body(request) | {"n_predict": 1})
        tokens = [DrawnToken(id_, self._score(event, request)) for id_ in event.tokens[:1]]
        return Step(tokens, event.timings.cache_n)

    async def _sample_locally(self, request: DrawRequest) -> Step:
        """Has the engine draw a dummy token, and samples from the top logprobs that it reports."""
        dummy = replace(
            request, allowed=self._tokenizer.anchor[-1:], max_tokens=1, top_logprobs=_CANDIDATES
        )
        event = await self._call("completion", self._body(dummy))
        if not event.completion_probabilities:
            raise broken(f"{self._connection.name} gave no probabilities")
        scores, bias = event.completion_probabilities[0].top_logprobs, request.bias
        known = {score.id: score.logprob for score in scores}
        ceiling = min(known.values(), default=0)  # no token that it left out is likelier
        candidates = request.allowed or [*known, *(id_ for id_ in bias if bias[id_] > 0)]
        if request.allowed and (reported := [id_ for id_ in request.allowed if id_ in known]):
            candidates = reported
        id_ = _sample(
            {id_: known.get(id_, ceiling) + bias.get(id_, 0) for id_ in candidates}, request
        )
        logprob = None
        if request.top_logprobs is not None and id_ in known:
            logprob = self._with_top(
                _Score(id=id_, logprob=known[id_], top_logprobs=scores), request
            )
        return Step([DrawnToken(id_, logprob)], event.timings.cache_n)

    def _body(self, request: DrawRequest) -> Json:
        body = self._sampling(request) | {
            "prompt": request.context,
            "n_predict": request.max_tokens,
        }
        body |= {"seed": request.seed, "return_tokens": True, "response_fields": _LAST_FIELDS}
        if request.top_logprobs is not None:
            body["n_probs"] = max(1, request.top_logprobs)  # 0 means none at all
        return body

    async def _call(self, route: str, body: Json) -> _Event:
        return await self._connection.call(_Event, f"../{route}", self._model | body)

    def _score(self, event: _Event, request: DrawRequest) -> pb.Logprob | None:
        if request.top_logprobs is None or not event.completion_probabilities:
            return None
        return self._with_top(event.completion_probabilities[0], request)

    def _with_top(self, score: _Score, request: DrawRequest) -> pb.Logprob:
        top = [self._logprob(s.id, s.logprob) for s in score.top_logprobs[: request.top_logprobs]]
        return self._logprob(score.id, score.logprob, top)


def _set_text(text: str, score: pb.Logprob) -> None:
    """A character's last token carries its only logprob, so that entry gets the whole text."""
    for entry in (score, *score.top):
        if entry.token_id == score.token_id:
            entry.token = text.encode()


def _sample(logits: dict[int, float], request: DrawRequest) -> int:
    ranked = sorted(logits, key=logits.__getitem__, reverse=True)
    temperature, top_k = request.parameters.temperature, request.parameters.top_k
    if not temperature or (best := logits[ranked[0]]) == -math.inf:
        return ranked[0]
    ranked = ranked[:top_k] if top_k > 0 else ranked
    weights = [math.exp((logits[id_] - best) / temperature) for id_ in ranked]
    return random.Random(request.seed).choices(ranked, weights)[0]


def _release_seconds(timings: _Timings) -> float:
    """How long llama.cpp needs to free a slot: it sees a closed connection at its next token.

    An earlier request would get another slot, which lacks this slot's cache.
    """
    step_ms = timings.predicted_per_token_ms if timings.predicted_n > 1 else timings.prompt_ms
    return min(2 * step_ms / 1000, _MAX_RELEASE_SECONDS)
