"""Text to ids and back, safely from any thread."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers


class Tokenizer:
    """Wraps the Rust core of a transformers tokenizer, whose own methods change shared state."""

    def __init__(self, pretrained: Any) -> None:
        self._core = pretrained.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()
        self._bos_id = pretrained.bos_token_id
        added = self._core.get_added_tokens_decoder()
        special = {id_: token.content for id_, token in added.items() if token.special}
        self.control_tokens: dict[int, str] = special
        longest_first = sorted(special.values(), key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.anchor = self.encode("a")  # plain text, to stand in for context that does not decode
        vocabulary = self._core.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token_chars: int = max(map(len, vocabulary))

    def encode_prompt(self, text: str) -> list[int]:
        """With the tokenizer's own BOS, unless the text already starts with one."""
        ids = _encode(self._core, text, add_special_tokens=True)
        if ids[:2] == [self._bos_id] * 2 and ids[1:] == self.encode(text):
            return ids[1:]
        return ids

    def encode(self, text: str) -> list[int]:
        return _encode(self._core, text)

    def encode_literally(self, text: str) -> list[int]:
        """Treats control tokens as ordinary characters."""
        return _encode(self._literal_core, text)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._core.decode(ids, skip_special_tokens=False)
        return text

    @cached_property
    def _literal_core(self) -> Any:
        core = tokenizers.Tokenizer.from_str(self._core.to_str())
        core.encode_special_tokens = True
        return core


def _encode(core: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch form releases the GIL.
    ids: list[int] = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids
