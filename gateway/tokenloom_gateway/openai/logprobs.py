"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Iterable

from tokenloom.v1.generate_pb2 import Logprob
from tokenloom_gateway.fields import IMPOSSIBLE_LOGPROB, Json


def chat_entries(logprobs: Iterable[Logprob]) -> list[Json]:
    return [_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in logprobs]


class CompletionLogprobs:
    """One choice's, piece by piece. Offsets count the characters of its text."""

    def __init__(self, echoed: str) -> None:
        self._echoed = echoed.encode()
        self._echoed_chars = len(echoed)
        self._passed = self._offset = self._answer_offset = 0

    def of(self, prompt: Iterable[Logprob], answer: Iterable[Logprob], text: str) -> Json:
        """`text` is what the tokens of `answer` released."""
        placed = [(token, self._in_prompt(token.token)) for token in prompt]
        placed += [(token, self._in_answer(token, text)) for token in answer]
        return {
            "tokens": [_spelt(token.token) for token, _ in placed],
            "token_logprobs": [_value(t) if t.HasField("logprob") else None for t, _ in placed],
            "top_logprobs": [_alternatives(token) for token, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }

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


def _entry(token: Logprob) -> Json:
    return {"token": _spelt(token.token), "logprob": _value(token), "bytes": list(token.token)}


def _alternatives(token: Logprob) -> Json | None:
    if not token.HasField("logprob"):
        return None
    listed: Json = {}
    for other in (*token.top, token):  # of tokens that are spelt alike, the likeliest stays
        listed.setdefault(_spelt(other.token), _value(other))
    return listed


def _value(token: Logprob) -> float:
    return max(token.logprob, IMPOSSIBLE_LOGPROB)


def _spelt(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _characters(text: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in text)  # those that begin in it
