"""What both forms of a pair share: a request's rules for cutting, and inputs that share parts."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol, TypeVar

from tokenloom.internal.rpc.failures import invalid
from tokenloom_worker.text.tokenizer import Tokenizer

Ids = Sequence[int]
Cuttable = TypeVar("Cuttable", str, memoryview)

# No real text has this many characters to a token. Tokenizing more would only waste seconds.
_CHARS_PER_TOKEN = 128


class TooLongError(Exception):
    """The message is the input's size, such as "600 tokens"."""


class Joined(Ids):
    """Parts in a row. A request's inputs hold their query once between them."""

    def __init__(self, *parts: Ids) -> None:
        self._parts = parts
        self._length = sum(map(len, parts))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return chain(*self._parts)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def stored(ids: Ids) -> memoryview:
    """Four bytes a token, and a slice copies nothing."""
    return memoryview(array("i", ids))


@dataclass(frozen=True, kw_only=True)
class Cutting:
    limit: int  # the most tokens in an input
    truncate: bool  # an input that is over the limit is cut, and not refused
    keep_end: bool = False
    text_tokens: int | None = None  # read of each document or text
    chunks: int = 1  # the most inputs that one document becomes

    def kept(self, whole: Cuttable, count: int) -> Cuttable:
        return whole[max(0, len(whole) - count) :] if self.keep_end else whole[:count]

    def shortened(self, text: str, is_query: bool = False) -> str:
        """Without the characters that cannot be in any input."""
        most = self.limit * _CHARS_PER_TOKEN * (1 if is_query else self.chunks)
        if len(text) > most and not (self.truncate or (self.text_tokens and not is_query)):
            raise TooLongError(f"{len(text)} characters")
        return self.kept(text, most)

    def of_text(self, ids: memoryview) -> memoryview:
        return self.kept(ids, self.text_tokens or len(ids))

    def room(self, own_tokens: int) -> int:
        """For the query and the document, beside the model's own tokens."""
        if self.limit < own_tokens + 2:
            problem = f"leaves no room for text: {own_tokens} of {self.limit} tokens are the prompt"
            raise invalid("max_tokens", problem)
        return self.limit - own_tokens

    def check(self, tokens: int) -> None:
        if tokens > self.limit and not self.truncate:
            raise TooLongError(f"{tokens} tokens")

    def in_chunks(self, ids: memoryview, size: int) -> list[memoryview]:
        ids = self.kept(ids, size * self.chunks)
        return [ids[start : start + size] for start in range(0, len(ids), size)] or [ids]


class PairFormat(Protocol):
    """Control tokens that are typed in a query, a document or an instruction stay text."""

    @property
    def takes_instruction(self) -> bool: ...

    def beside(self, query: str, instruction: str, cutting: Cutting) -> Callable[[str], list[Ids]]:
        """A function from a document to its inputs. Both may raise TooLongError."""


def plain_ids(tokenizer: Tokenizer, text: str) -> memoryview:
    ids = tokenizer.encode(text)
    if not tokenizer.control_tokens.keys().isdisjoint(ids):  # rare, and the other way is slower
        ids = tokenizer.encode_literally(text)
    return stored(ids)
