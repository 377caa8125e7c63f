"""Answers Score: makes a request's inputs, has their logits computed, and activates those."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1.embed_pb2 import ScoreRequest, ScoreResponse, Scores
from tokenloom_worker.batch import Floats
from tokenloom_worker.engine.outputs import NOT_FINITE
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.checks.score_limits import check_request, query_field
from tokenloom_worker.host.threads import TextPool, Ticket, current_owner
from tokenloom_worker.loading.loaded import LoadedModel
from tokenloom_worker.runtimes.local.errors import error_for
from tokenloom_worker.text.scoring.inputs import Cutting, Ids, TooLongError
from tokenloom_worker.text.tokenizer import TooManyTokensError
from tokenloom_worker.text.windows import UnsplittableError

MAX_TOKENS = 2**22  # in a request, with a query counted for each of its documents
_MAX_CHUNKS = 10_000  # of all documents together
_MAX_VALUES = 2**23  # the reply must fit in one message

# Gives the inputs' logits, as [inputs, labels], and how many of their tokens were cached.
Compute = Callable[[list[Ids], Owner], Awaitable[tuple[Floats, int]]]


class Scorer:
    def __init__(self) -> None:
        self._threads = TextPool("score")

    async def score(
        self, request: ScoreRequest, model: LoadedModel, compute: Compute
    ) -> ScoreResponse:
        owner, tokenize = current_owner(), partial(_tokenize, request, model)
        by_text = await self._threads.run(Ticket(owner, request.ByteSize()), tokenize)
        inputs = [ids for chunks in by_text for ids in chunks]
        logits, cached = await compute(inputs, owner)
        if not np.isfinite(logits).all():
            raise error_for(NOT_FINITE, model)
        scoring = model.scoring
        assert scoring
        starts = np.cumsum([0, *map(len, by_text[:-1])])
        scores = np.maximum.reduceat(logits, starts)  # a document is as good as its best chunk
        if not request.raw:
            activation = scoring.pair_activation if request.queries else scoring.label_activation
            scores = activation(scores)
        return ScoreResponse(
            scores=[Scores(values=row) for row in scores.tolist()],
            labels=[] if request.queries else scoring.labels,
            prompt_tokens=sum(map(len, inputs)),
            cached_tokens=cached,
            model=model.info.names[0],
        )


def _tokenize(request: ScoreRequest, model: LoadedModel) -> list[list[Ids]]:
    """Each text's inputs. A text has several only if it is a document in chunks."""
    check_request(request, model.info)
    scoring = model.scoring
    assert scoring
    if len(request.texts) > (fitting := _MAX_VALUES // max(1, len(scoring.labels))):
        raise invalid("texts", f"may have {fitting} entries for a model with so many labels")
    if request.instruction and not (scoring.pairs and scoring.pairs.takes_instruction):
        problem = "is not supported: the model's template has no place for one"
        raise invalid("instruction", problem, Reason.UNSUPPORTED_PARAMETER)
    instruction = request.instruction if request.HasField("instruction") else scoring.instruction
    truncate = request.truncate or request.HasField("max_chunks")
    limits = model.info.context_length, scoring.max_tokens, truncate and request.max_tokens
    cutting = Cutting(
        limit=min(filter(None, limits)),
        truncate=truncate,
        keep_end=request.keep_end,
        text_tokens=request.max_text_tokens or None,
        chunks=request.max_chunks or 1,
    )
    inputs_of: Callable[[str], list[Ids]] = partial(scoring.texts.alone, cutting=cutting)
    by_text, tokens, chunks = [], 0, 0
    for index, text in enumerate(request.texts):
        if scoring.pairs and index < len(request.queries):
            with _blaming(query_field(request, index), cutting):
                inputs_of = scoring.pairs.beside(request.queries[index], instruction, cutting)
        with _blaming(field := f"texts[{index}]", cutting, with_query=bool(request.queries)):
            by_text.append(inputs := inputs_of(text))
        if not all(inputs):
            raise invalid(field, "must not be empty")
        if (tokens := tokens + sum(map(len, inputs))) > MAX_TOKENS:
            problem = f"may have {MAX_TOKENS} tokens in all, with a query counted for each document"
            raise invalid("texts", problem)
        if (chunks := chunks + len(inputs)) > _MAX_CHUNKS:
            raise invalid("texts", f"may make {_MAX_CHUNKS} chunks in all")
        if model.tokenizer.size > model.info.vocab_size:
            _check_embedded(inputs, model, field)
    return by_text


def _check_embedded(inputs: list[Ids], model: LoadedModel, field: str) -> None:
    if (highest := max(map(max, inputs))) >= model.info.vocab_size:
        raise invalid(field, f"has the token {highest}, for which the model has no embedding")


@contextmanager
def _blaming(field: str, cutting: Cutting, with_query: bool = False) -> Iterator[None]:
    try:
        yield
    except TooLongError as error:
        problem = (
            f"is too long: {error}{' with its query' * with_query}, and the model's maximum "
            f"context length is {cutting.limit} tokens. Split it, or set truncate"
        )
        raise invalid(field, problem, Reason.CONTEXT_LENGTH_EXCEEDED) from error
    except (UnsplittableError, TooManyTokensError) as error:
        raise invalid(field, str(error)) from error
    except TokenloomError as error:
        if error.field != "messages":  # the escaper's name for any text
            raise
        raise invalid(field, error.message.removeprefix("messages ")) from error
