"""Text to ids and back, safely from any thread."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import tokenizers

from tokenloom_worker.text.windows import (
    WINDOW_CHARS,
    Span,
    UnsplittableError,
    Window,
    encode_in_windows,
)

MAX_TOKENS = 2**22  # in one text. 8 MiB of one-letter words have this many tokens
_MAX_PYTHON_CHARS = 2**21
_SCAN_CHARS = 4096  # a regex search holds the GIL, so each is kept short
_SHORT_DECODE_TOKENS = 256

# GPT-2 spells a printable byte as itself, and any other byte as a letter from U+0100 on.
_OWN_LETTER = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_BY_LETTER = {chr(byte): byte for byte in _OWN_LETTER} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_OWN_LETTER}))
}


class TooManyTokensError(Exception):
    """Encoding stopped before the text's end, at more tokens than were asked for."""


class Tokenizer:
    """Wraps a transformers tokenizer. `also_control` names added tokens to treat as special.

    `closes` is false where a text is to be continued: many fine-tunes are saved with a tokenizer
    that appends an EOS, for training.
    """

    def __init__(
        self, pretrained: Any, also_control: Collection[str] = (), closes: bool = True
    ) -> None:
        also_control = [*also_control, *pretrained.all_special_tokens]  # not always flagged
        self._core: _RustCore | _PythonCore = (
            _RustCore(pretrained.backend_tokenizer, also_control)
            if hasattr(pretrained, "backend_tokenizer")
            else _PythonCore(pretrained)
        )
        self._unknown_id = pretrained.unk_token_id
        self.bos_id: int | None = pretrained.bos_token_id
        self.control_tokens: dict[int, str] = {
            id_: token.content
            for id_, token in pretrained.added_tokens_decoder.items()
            if token.special or token.content in also_control
        }
        self.added_ids = frozenset[int](pretrained.added_tokens_decoder)
        longest_first = sorted(self.control_tokens.values(), key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._longest_control_chars = max(map(len, longest_first), default=0)
        self.anchor = self.encode("a")  # plain text, to stand in for context that does not decode
        # What the tokenizer puts around a text: a BOS, or BERT's [CLS] and [SEP].
        wrapped = self._core.encode("a", add_special_tokens=True)
        at = wrapped.index(self.anchor[0]) if self.anchor else len(wrapped)
        self.prefix = wrapped[:at]
        self.suffix = wrapped[at + len(self.anchor) :] if closes else []
        vocabulary = pretrained.get_vocab()
        self._spelling = pretrained.convert_ids_to_tokens
        self._token_bytes: dict[int, bytes] = {}
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token_chars: int = max(map(len, vocabulary))

    def warm_up(self) -> None:
        """Builds the literal tokenizer, which holds the GIL, so that no request has to."""
        self.encode_literally("a")

    def encode_prompt(self, text: str, most: int = MAX_TOKENS) -> list[int]:
        return self.wrap(self.encode(text, most))

    def wrap(self, ids: list[int]) -> list[int]:
        """Adds the tokenizer's own special tokens, but no second BOS."""
        has_bos = ids[:1] == self.prefix == [self.bos_id]
        return [*([] if has_bos else self.prefix), *ids, *self.suffix]

    def encode(self, text: str, most: int = MAX_TOKENS) -> list[int]:
        """A long text may raise UnsplittableError or, past `most` tokens, TooManyTokensError."""
        if len(text) <= WINDOW_CHARS:
            return self._core.encode(text)
        return self._collect(self._core.encode_long(text, literally=False), most)

    def encode_literally(self, text: str, most: int = MAX_TOKENS) -> list[int]:
        """Treats control tokens as ordinary characters."""
        ids = []
        for id_ in self._collect(self._core.encode_long(text, literally=True), most):
            # A unigram vocabulary has its control tokens among its ordinary pieces too.
            if len(spelt := self.control_tokens.get(id_, "")) > 1 and id_ != self._unknown_id:
                ids += self.encode(spelt[:1]) + self._core.encode_literally(spelt[1:])
            else:
                ids.append(id_)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._core.decode(ids)

    def byte_spans(self, text: str) -> list[tuple[int, int]] | None:
        """Where each token of `encode_prompt` is in the UTF-8 of `text`, if the tokenizer knows."""
        if not isinstance(self._core, _RustCore):
            return None
        ids: list[int] = []
        in_chars: list[Span] = []
        for begin, part, spans in self._core.windows(text, literally=False):
            ids += part
            in_chars += ((begin + start, begin + end) for start, end in spans)
        cuts = sorted({0, len(text), *(cut for span in in_chars for cut in span)})
        sizes = (len(text[start:end].encode()) for start, end in pairwise(cuts))
        at = dict(zip(cuts, accumulate(sizes, initial=0), strict=True))
        before, last = len(self.wrap(ids)) - len(ids) - len(self.suffix), at[len(text)]
        in_bytes = [(at[start], at[end]) for start, end in in_chars]
        return [*[(0, 0)] * before, *in_bytes, *[(last, last)] * len(self.suffix)]

    def split_at_controls(self, text: str) -> Iterator[tuple[str, str]]:
        """Pairs of plain text and the control token after it. The last pair has no token."""
        done = 0
        for begin in range(0, len(text), _SCAN_CHARS):
            end = begin + _SCAN_CHARS
            reach = end + self._longest_control_chars
            for match in self.control_pattern.finditer(text, max(begin, done), reach):
                if match.start() < end:
                    yield text[done : match.start()], match[0]
                    done = match.end()
        yield text[done:], ""

    def token_bytes(self, id_: int) -> bytes:
        """What a token adds to a text, in UTF-8."""
        if id_ not in self._token_bytes:
            text = self.decode([*self.anchor, id_]).removeprefix(self._anchor_text)
            partial = _bytes_spelt(self._spelling(id_)) if "\ufffd" in text else None
            self._token_bytes[id_] = partial or self.control_tokens.get(id_, text).encode()
        return self._token_bytes[id_]

    @cached_property
    def drops_first_space(self) -> bool:
        """SentencePiece begins a text with a space, which decoding leaves out."""
        spaced = (id_ for id_ in self.encode("a a") if self.token_bytes(id_).startswith(b" "))
        return any(not self.decode([id_]).startswith(" ") for id_ in spaced)

    @cached_property
    def _anchor_text(self) -> str:
        return self.decode(self.anchor)

    def _collect(self, parts: Iterator[list[int]], most: int) -> list[int]:
        ids: list[int] = []
        shared: dict[int, int] = {}  # equal ids share one int object, which saves 80% of the memory
        for part in parts:
            if len(ids) > most:
                raise TooManyTokensError(f"has more than {most} tokens")
            ids += map(shared.setdefault, part, part)
        return ids


class _RustCore:
    """Calls the Rust tokenizer directly, since transformers' methods change shared state."""

    def __init__(self, core: Any, also_control: Collection[str]) -> None:
        self._core = core
        self._also_control = also_control
        core.no_truncation()
        core.no_padding()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return _encode(self._core, text, add_special_tokens)

    def encode_long(self, text: str, literally: bool) -> Iterator[list[int]]:
        return (window.ids for window in self.windows(text, literally))

    def windows(self, text: str, literally: bool) -> Iterator[Window]:
        def with_spans(part: str) -> tuple[list[int], list[Span]]:
            encoding = core.encode_batch([part], add_special_tokens=False)[0]
            return encoding.ids, encoding.offsets

        core = self._literal_core if literally else self._core
        return encode_in_windows(with_spans, text)

    def encode_literally(self, text: str) -> list[int]:
        return _encode(self._literal_core, text)

    def decode(self, ids: Sequence[int]) -> str:
        if len(ids) > _SHORT_DECODE_TOKENS:  # the batch form releases the GIL, at a cost
            return str(self._core.decode_batch([ids], skip_special_tokens=False)[0])
        return str(self._core.decode(ids, skip_special_tokens=False))

    @cached_property
    def _literal_core(self) -> Any:
        core = tokenizers.Tokenizer.from_str(self._core.to_str())
        core.add_special_tokens(list(self._also_control))
        core.encode_special_tokens = True
        return core


class _PythonCore:
    """The few tokenizers that have no Rust form, such as ByT5's and Marian's."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._pretrained.encode(text, add_special_tokens=add_special_tokens))

    def encode_long(self, text: str, literally: bool) -> Iterator[list[int]]:
        if len(text) > _MAX_PYTHON_CHARS:  # without offsets, windows cannot be joined
            raise UnsplittableError(f"may have {_MAX_PYTHON_CHARS} characters for this tokenizer")
        yield self.encode_literally(text) if literally else self.encode(text)

    def encode_literally(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return list(self._pretrained.encode(text, **options))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._pretrained.decode(list(ids), clean_up_tokenization_spaces=False))


def _bytes_spelt(token: str) -> bytes | None:
    """For part of a character, SentencePiece writes <0xE9>, and GPT-2 a letter for each byte."""
    if match := re.fullmatch(r"<0x(\w\w)>", token):
        return bytes.fromhex(match[1])
    if all(letter in _BYTE_BY_LETTER for letter in token):
        return bytes(map(_BYTE_BY_LETTER.__getitem__, token))
    return None


def _encode(core: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch form releases the GIL.
    ids: list[int] = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids
