"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from tokenloom.v1.generate_pb2 import Logprob
from tokenloom_gateway.dialects.common.requests.fields import IMPOSSIBLE_LOGPROB
from tokenloom_gateway.dialects.openai import shapes
from tokenloom_gateway.limits.answers import PackedDeltas, Recording
from tokenloom_gateway.limits.json_output import Item, LongList

_TOKENS_PER_BATCH = 64


def chat_entries(logprobs: Iterable[Logprob]) -> list[shapes.TokenLogprob]:
    return list(map(_chat_entry, logprobs))


def long_chat_entries(deltas: PackedDeltas) -> LongList[shapes.TokenLogprob]:
    return LongList(lambda: map(_chat_entry, deltas.logprobs()), _TOKENS_PER_BATCH)


class CompletionLogprobs:
    """One choice's, piece by piece. Offsets count the characters of its text."""

    def __init__(self, echoed: bytes, echoed_chars: int) -> None:
        self._echoed = echoed
        self._echoed_chars = echoed_chars
        self._passed = self._offset = self._answer_offset = 0

    def of(
        self, prompt: Iterable[Logprob], answer: Iterable[Logprob], text: str
    ) -> shapes.TextLogprobs:
        """`text` is what the tokens of `answer` released."""
        tokens = [*prompt, *answer]
        return {
            "tokens": list(map(_token_text, tokens)),
            "token_logprobs": list(map(_value_if_any, tokens)),
            "top_logprobs": list(map(_alternatives, tokens)),
            "text_offset": list(self._offsets(prompt, answer, text)),
        }

    def of_whole(self, recording: Recording, text: str) -> shapes.TextLogprobs:
        prompt, answer = recording.prompt_logprobs, recording.deltas.logprobs

        def column(cell: Callable[[Logprob], Item]) -> LongList[Item]:
            return LongList(lambda: map(cell, chain(prompt(), answer())), _TOKENS_PER_BATCH)

        offsets = LongList(lambda: self._offsets(prompt(), answer(), text), _TOKENS_PER_BATCH)
        return {
            "tokens": column(_token_text),
            "token_logprobs": column(_value_if_any),
            "top_logprobs": column(_alternatives),
            "text_offset": offsets,
        }

    def _offsets(
        self, prompt: Iterable[Logprob], answer: Iterable[Logprob], text: str
    ) -> Iterator[int]:
        yield from (self._in_prompt(token.token) for token in prompt)
        yield from (self._in_answer(token, text) for token in answer)

    def _in_prompt(self, token: bytes) -> int:
        """A BOS is not in the text, and nor is the space that SentencePiece puts before it."""
        offset = self._offset
        for spelling in (token, token.removeprefix(b" ")):
            if self._echoed.startswith(spelling, self._passed):
                self._passed += len(spelling)
                self._offset += _characters(spelling)
                break
        return offset

    def _in_answer(self, token: Logprob, text: str) -> int:
        offset, spelling = self._echoed_chars + self._answer_offset, token.token
        if not self._answer_offset and text and not text.startswith(" "):
            spelling = spelling.removeprefix(b" ")
        self._answer_offset += 0 if token.control else _characters(spelling)
        return offset


def _chat_entry(token: Logprob) -> shapes.TokenLogprob:
    return {**_entry(token), "top_logprobs": list(map(_entry, token.top))}


def _entry(token: Logprob) -> shapes.Alternative:
    return {"token": _spelt(token.token), "logprob": _value(token), "bytes": list(token.token)}


def _alternatives(token: Logprob) -> dict[str, float] | None:
    if not token.HasField("logprob"):
        return None
    listed: dict[str, float] = {}
    for other in (*token.top, token):  # of tokens that are spelt alike, the likeliest stays
        listed.setdefault(_spelt(other.token), _value(other))
    return listed


def _value(token: Logprob) -> float:
    return max(token.logprob, IMPOSSIBLE_LOGPROB)


def _value_if_any(token: Logprob) -> float | None:
    return _value(token) if token.HasField("logprob") else None


def _token_text(token: Logprob) -> str:
    return _spelt(token.token)


def _spelt(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _characters(text: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in text)  # the characters that begin in `text`
