"""Pairs as a tokenizer joins them, such as BERT's [CLS] query [SEP] document [SEP]."""

from collections.abc import Callable
from typing import Any

from tokenloom.internal.rpc.failures import invalid
from tokenloom_worker.text.scoring.inputs import Cutting, Ids, Joined, plain_ids
from tokenloom_worker.text.tokenizer import Tokenizer


class TokenPairs:
    takes_instruction = True  # it goes before the query

    def __init__(self, pretrained: Any, tokenizer: Tokenizer, lower_case: bool) -> None:
        self._tokenizer = tokenizer
        self._lower_case = lower_case
        single, pair, word = pretrained("a").input_ids, pretrained("a", "a"), tokenizer.anchor
        ids: list[int] = pair.input_ids
        first = ids.index(word[0])
        second = ids.index(word[0], first + len(word))
        self._prefix, self._middle = ids[:first], ids[first + len(word) : second]
        self._suffix = ids[second + len(word) :]
        at = single.index(word[0])
        self._around_one = single[:at], single[at + len(word) :]
        types: list[int] = pair.get("token_type_ids") or [0] * len(ids)
        self.has_types = any(types) and bool(self._middle)
        self._prefix_types, self._middle_types = types[:first], types[first + len(word) : second]
        self._text_types = types[first], types[second]
        self._suffix_types = types[second + len(word) :]

    def alone(self, text: str, cutting: Cutting) -> list[Ids]:
        prefix, suffix = self._around_one
        room = cutting.room(own := len(prefix) + len(suffix))
        ids = cutting.of_text(self._read(cutting.shortened(text)))
        cutting.check(own + len(ids))
        return [Joined(prefix, cutting.kept(ids, room), suffix)]

    def beside(self, query: str, instruction: str, cutting: Cutting) -> Callable[[str], list[Ids]]:
        room = cutting.room(own := len(self._prefix) + len(self._middle) + len(self._suffix))
        asked = self._read(cutting.shortened(instruction + query, is_query=True))
        cutting.check(own + len(asked))
        before_query = 0 if cutting.keep_end else len(self._read(instruction))

        def inputs(document: str) -> list[Ids]:
            ids = cutting.of_text(self._read(cutting.shortened(document)))
            cutting.check(own + len(asked) + len(ids))
            first = cutting.kept(asked, _share_of_query(len(asked), len(ids), room))
            if len(first) <= before_query and len(first) < len(asked):
                raise invalid("instruction", "is too long: it leaves no room for the query")
            return [
                Joined(self._prefix, first, self._middle, chunk, self._suffix)
                for chunk in cutting.in_chunks(ids, max(1, room - len(first)))
            ]

        return inputs

    def token_types(self, ids: Ids) -> list[int]:
        """A text holds no control token, so the first separator is the end of the query."""
        tokens, start = list(ids), len(self._prefix)
        end = tokens.index(self._middle[0], start)
        first = self._prefix_types + [self._text_types[0]] * (end - start) + self._middle_types
        if (left := len(tokens) - len(first) - len(self._suffix)) < 0:  # one text, and no pair
            return (first + self._suffix_types[1:])[: len(tokens)]
        return first + [self._text_types[1]] * left + self._suffix_types

    def _read(self, text: str) -> memoryview:
        return plain_ids(self._tokenizer, text.lower() if self._lower_case else text)


def _share_of_query(query: int, document: int, room: int) -> int:
    """In tokens, by transformers' "longest_first": the longer text is cut until both fit."""
    if query + document <= room:
        return query
    shorter = min(query, document, room // 2)
    return shorter if query <= document else room - shorter
