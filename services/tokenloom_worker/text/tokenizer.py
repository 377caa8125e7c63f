"""Text to ids and back, safely from any thread."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import tokenizers


class Tokenizer:
    """Wraps a transformers tokenizer. `also_control` names added tokens to treat as special."""

    def __init__(self, pretrained: Any, also_control: Collection[str] = ()) -> None:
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
        longest_first = sorted(self.control_tokens.values(), key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.anchor = self.encode("a")  # plain text, to stand in for context that does not decode
        # What the tokenizer puts around a text: a BOS, or BERT's [CLS] and [SEP].
        wrapped = self._core.encode("a", add_special_tokens=True)
        at = wrapped.index(self.anchor[0]) if self.anchor else len(wrapped)
        self.prefix, self.suffix = wrapped[:at], wrapped[at + len(self.anchor) :]
        vocabulary = pretrained.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token_chars: int = max(map(len, vocabulary))

    def encode_prompt(self, text: str) -> list[int]:
        return self.wrap(self.encode(text))

    def wrap(self, ids: list[int]) -> list[int]:
        """Adds the tokenizer's own special tokens, but no second BOS."""
        has_bos = ids[:1] == self.prefix == [self.bos_id]
        return [*([] if has_bos else self.prefix), *ids, *self.suffix]

    def encode(self, text: str) -> list[int]:
        return self._core.encode(text)

    def encode_literally(self, text: str) -> list[int]:
        """Treats control tokens as ordinary characters."""
        ids = []
        for id_ in self._core.encode_literally(text):
            # A unigram vocabulary has its control tokens among its ordinary pieces too.
            if len(spelt := self.control_tokens.get(id_, "")) > 1 and id_ != self._unknown_id:
                ids += self.encode(spelt[:1]) + self._core.encode_literally(spelt[1:])
            else:
                ids.append(id_)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._core.decode(ids)


class _RustCore:
    """Goes around transformers' own methods, which change shared state."""

    def __init__(self, core: Any, also_control: Collection[str]) -> None:
        self._core = core
        self._also_control = also_control
        core.no_truncation()
        core.no_padding()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return _encode(self._core, text, add_special_tokens)

    def encode_literally(self, text: str) -> list[int]:
        return _encode(self._literal_core, text)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._core.decode(ids, skip_special_tokens=False)
        return text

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

    def encode_literally(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return list(self._pretrained.encode(text, **options))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._pretrained.decode(list(ids), clean_up_tokenization_spaces=False))


def _encode(core: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch form releases the GIL.
    ids: list[int] = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids
