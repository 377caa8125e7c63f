"""Checks that each token id means the same to the engine as to the worker's tokenizer."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import aclosing

from tokenloom import TokenloomError
from tokenloom.internal.parameters import neutral_parameters
from tokenloom.internal.rpc.failures import quoted
from tokenloom.v1.generate_pb2 import Chat
from tokenloom_worker.runtimes.upstream.errors import Disagreement
from tokenloom_worker.runtimes.upstream.ids.dialect import Dialect, DrawRequest
from tokenloom_worker.runtimes.upstream.ids.fragments import is_text
from tokenloom_worker.text.chat.format import EXAMPLE, ChatFormat
from tokenloom_worker.text.tokenizer import Tokenizer

_SAMPLE = "So it begins: the quick fox paid 1234567 kr for a café, 鲸鱼 and 🦊.\ndef f(x): return x"
_FIRST_TOKENS = 3  # engines differ over the space that SentencePiece puts before a text
_SLICE_TOKENS = 1024


async def check_vocabulary(dialect: Dialect, tokenizer: Tokenizer, vocab_size: int) -> None:
    ours, theirs = tokenizer.encode(_SAMPLE), await dialect.encode(_SAMPLE)
    if (tail := ours[_FIRST_TOKENS:]) != theirs[-len(tail) :]:
        raise Disagreement(f"it encodes a sample as {_brief(theirs)}, and not as {_brief(ours)}")
    # Tokens that hold part of a character cannot be compared as text. The sample covers some.
    ids = await asyncio.to_thread(
        lambda: [id_ for id_ in range(vocab_size) if is_text(tokenizer.token_bytes(id_))]
    )
    for begin in range(0, len(ids), _SLICE_TOKENS):
        await _compare(dialect, tokenizer, ids[begin : begin + _SLICE_TOKENS])
    if dialect.needs_test_request:
        request = DrawRequest(
            context=ours[:_FIRST_TOKENS], max_tokens=1, parameters=neutral_parameters(), seed=0
        )
        async with aclosing(dialect.draw(request)) as steps:
            if not [drawn async for step in steps for drawn in step.tokens]:
                raise Disagreement("it returns no token ids, so it is probably too old")


async def has_another_template(
    dialect: Dialect, tokenizer: Tokenizer, chat_format: ChatFormat
) -> bool:
    """Whether the engine is known to render the simplest chat differently from the worker."""
    try:
        theirs = await dialect.render([{"role": m.role, "content": m.content} for m in EXAMPLE])
    except TokenloomError:  # older releases cannot tell, and a base model has no template
        return False
    bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])
    # A template may print the date. So ours is rendered now, and digits are ignored, since time
    # zones may differ.
    ours = tokenizer.decode(chat_format.encode(Chat(messages=EXAMPLE)))
    ours, theirs = (re.sub(r"\d", "", _bare(text).removeprefix(bos)) for text in (ours, theirs))
    return ours != theirs


async def _compare(dialect: Dialect, tokenizer: Tokenizer, ids: Sequence[int]) -> None:
    ours = b"".join(map(tokenizer.token_bytes, ids)).decode()
    theirs = await dialect.decode(ids)
    # llama.cpp spells nothing for the tokens that a model keeps in reserve.
    reserved = not theirs and all(id_ in tokenizer.added_ids for id_ in ids)
    if reserved or _bare(ours) == _bare(theirs):
        return
    if len(ids) == 1:
        raise Disagreement(f"its token {ids[0]} is {quoted(theirs)}, and not {quoted(ours)}")
    for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :]):
        await _compare(dialect, tokenizer, half)


def _bare(text: str) -> str:
    """Decoders differ in the spaces that they put between tokens, and in how they spell them."""
    return "".join(text.replace("▁", " ").split())


def _brief(ids: list[int]) -> str:
    return f"{len(ids)} tokens ({', '.join(map(str, ids[:8]))}, ...)"
