"""A GGUF file's tokens, checked, and which of them are special or end an answer."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

# A file names at most three end tokens, where generation_config.json may have listed more.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
_ENDS_IF_SPECIAL = ("</s>", "<eos>")  # to some vocabularies these are ordinary text
# Some files mark these as normal tokens, which would split every turn's marker into pieces.
_STARTS = ("<|im_start|>", "<start_of_turn>")
# Gemma 4's converter marks these as normal, so that llama.cpp prints them. Here they are control
# tokens, so that a user's text cannot produce them.
_GEMMA4_SPECIAL = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>"),
    *('<|"|>',),
)
_LONGEST_TOKEN_CHARS = 2**12  # finding a token's merges takes the square of its length


class Vocabulary:
    """Raises ValueError for metadata that holds no usable vocabulary."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.kind: str = self.value("model", str, "none")
        tokens = self.array("tokens", str)
        if not tokens or max(map(len, tokens)) > _LONGEST_TOKEN_CHARS:
            raise ValueError("tokenizer.ggml.tokens is empty, or has a token that is too long")
        types = self.array("token_type", int, len(tokens)) or [TokenType.NORMAL] * len(tokens)
        self.scores = self.array("scores", int | float, len(tokens)) or [0] * len(tokens)
        # The converter pads the vocabulary to the embeddings. Those rows must never be sampled.
        size = len(tokens)
        while size > 1 and re.fullmatch(r"\[PAD\d+\]", tokens[size - 1]):
            size -= 1
        self.ids: dict[str, int] = {}
        for id_, token in enumerate(tokens[:size]):
            self.ids[token if token and token not in self.ids else f"[PAD{id_}]"] = id_
        self.tokens = list(self.ids)
        if len(self.tokens) != size:
            raise ValueError("tokenizer.ggml.tokens holds a token twice")
        self.types: list[int] = types[:size]
        for token in (*_ENDS, *_STARTS, *(_GEMMA4_SPECIAL if self.kind == "gemma4" else ())):
            if token in self.ids:
                self.types[self.ids[token]] = TokenType.CONTROL

    def value(self, key: str, kind: type, default: Any) -> Any:
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(value, kind):
            raise ValueError(f"tokenizer.ggml.{key} cannot be {value!r:.80}")
        return value

    def array(self, key: str, kind: Any, at_least: int = 0) -> list[Any]:
        """Empty if the file has none. An array's items are all of one type."""
        items: list[Any] = self.value(key, list, [])
        if items and not (isinstance(items[0], kind) and len(items) >= at_least):
            raise ValueError(f"tokenizer.ggml.{key} has too few items, or items of the wrong type")
        return items

    def with_role(self, role: str) -> str | None:
        """`role` is as in the keys: bos, eos, unknown, and so on."""
        # SentencePiece's own numbers, which the earliest files leave out.
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self.kind == "llama" else {}
        id_ = self.value(f"{role}_token_id", int, usual.get(role, -1))
        return self.tokens[id_] if 0 <= id_ < len(self.tokens) else None

    def special(self, role: str) -> str | None:
        """None if the role's token is ordinary text: many configs pad with token 0, or "!"."""
        token = self.with_role(role)
        is_text = token and self.types[self.ids[token]] == TokenType.NORMAL
        return None if token and is_text and not re.fullmatch(r"<.+>|\[.+\]", token) else token

    def of_type(self, *types: TokenType) -> list[str]:
        return [token for token, kind in zip(self.tokens, self.types, strict=True) if kind in types]

    def end_ids(self) -> list[int]:
        special = self.of_type(TokenType.CONTROL)
        ends = {*map(self.with_role, ("eos", "eot", "eom")), *_ENDS, "<|end|>"}
        ends.update(token for token in _ENDS_IF_SPECIAL if token in special)
        listed = self.array("eos_token_ids", int)  # by Ollama
        ends.update(self.tokens[id_] for id_ in listed if 0 <= id_ < len(self.tokens))
        if "<|return|>" in self.ids:  # in gpt-oss's format, the answer goes on after a message ends
            ends.remove("<|end|>")
        return sorted(self.ids[token] for token in ends if token in self.ids)
