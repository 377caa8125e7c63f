"""Pairs in a chat template that prints the roles "query" and "document"."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import takewhile
from typing import Any

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom_worker.text.chat.escaping import ControlTokenEscaper
from tokenloom_worker.text.scoring.inputs import Cutting, Ids, Joined, plain_ids, stored
from tokenloom_worker.text.tokenizer import Tokenizer

_QUERY, _DOCUMENT, _INSTRUCTION = "0query0", "0document0", "0instruction0"
_MERGED_TOKENS = 8  # the most by which a pair may be shorter than its parts, tokenized apart


class PairTemplate:
    """`variables` are the checkpoint's own for its template, such as add_generation_prompt."""

    def __init__(self, pretrained: Any, source: str, variables: Mapping[str, Any] = {}) -> None:
        self._pretrained = pretrained
        self._options = {**variables, "chat_template": source, "tokenize": False}
        self._in_parts = False
        if not self.prints_pairs:  # a template for images loops over a message's parts
            self._in_parts = True

    @property
    def prints_pairs(self) -> bool:
        return _QUERY in self.example and _DOCUMENT in self.example

    @property
    def example(self) -> str:
        try:
            return self.render(_QUERY, _DOCUMENT, _INSTRUCTION)
        except Exception:  # a template is a program, and can raise anything
            return ""

    def render(self, query: str, document: str, instruction: str) -> str:
        texts = {"system": instruction} if instruction else {}
        turns = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._in_parts else text}
            for role, text in (texts | {"query": query, "document": document}).items()
        ]
        return str(self._pretrained.apply_chat_template(turns, **self._options))


class TemplatePairs:
    def __init__(self, template: PairTemplate, tokenizer: Tokenizer) -> None:
        self.takes_instruction = _INSTRUCTION in template.example
        self._template = template
        self._tokenizer = tokenizer
        self._own_tokens = len(tokenizer.encode(template.render("", "", "")))
        one, other = (tokenizer.encode(template.render(t, t, "")) for t in ("0", "1 2 3 4"))
        same = takewhile(lambda ids: ids[0] == ids[1], zip(one[::-1], other[::-1], strict=False))
        self._closing = [id_ for id_, _ in same][::-1]  # what an input ends with, even if it is cut

    def beside(self, query: str, instruction: str, cutting: Cutting) -> Callable[[str], list[Ids]]:
        tokenizer, escaper = self._tokenizer, ControlTokenEscaper(self._tokenizer)
        query = cutting.shortened(query, is_query=True)
        instruction = escaper.hide(instruction)
        own = len(escaper.encode(self._render("", "", instruction)))
        if instruction and own + 2 > cutting.limit >= self._own_tokens + 2:
            raise invalid(
                "instruction", "is too long: it leaves no room for a query and a document"
            )
        room, asked = cutting.room(own), plain_ids(tokenizer, query)
        cutting.check(own + len(asked) - _MERGED_TOKENS)

        @cache
        def encoder(query_tokens: int) -> Callable[[str], Ids]:
            is_whole = query_tokens >= len(asked)
            text = query if is_whole else self._text(cutting.kept(asked, query_tokens))
            return self._encoder(escaper.hide(text), instruction, escaper, cutting)

        def inputs(document: str) -> list[Ids]:
            whole = plain_ids(tokenizer, document := cutting.shortened(document))
            ids = cutting.of_text(whole)
            cutting.check(own + len(asked) + len(ids) - _MERGED_TOKENS)
            if len(ids) < len(whole):
                document = self._text(ids)
            if len(asked) + len(ids) <= room or not cutting.truncate:
                return [encoder(len(asked))(document)]
            if len(asked) < room and cutting.chunks == 1 and not cutting.keep_end:
                return [encoder(len(asked))(document)]  # it cuts the document's end off
            share = min(len(asked), room // 2)
            return [encoder(share)(self._text(c)) for c in cutting.in_chunks(ids, room - share)]

        return inputs

    def _encoder(
        self, query: str, instruction: str, escaper: ControlTokenEscaper, cutting: Cutting
    ) -> Callable[[str], Ids]:
        """The lines before the document's own are tokenized once, and are held once."""
        example = self._render(query, _DOCUMENT, instruction)
        lines = example[: example.rfind("\n", 0, example.rfind(_DOCUMENT) - 1) + 1]
        shared = stored(escaper.encode(lines))
        # Some tokenizers begin every text with a space, and some merge tokens across lines.
        if [*shared, *escaper.encode(example[len(lines) :])] != escaper.encode(example):
            lines, shared = "", shared[:0]

        def encode(document: str) -> Ids:
            text = self._render(query, escaper.hide(document), instruction)
            rest = text.removeprefix(lines)
            if rest[:1].isspace() or not text.startswith(lines):  # whitespace joins a line's end
                start, end = shared[:0], stored(escaper.encode(text))
            else:
                start, end = shared, stored(escaper.encode(rest))
            cutting.check(len(start) + len(end))
            if len(start) + len(end) <= cutting.limit:
                return Joined(start, end)
            kept = cutting.limit - len(self._closing)
            return Joined(start[:kept], stored(end[: max(0, kept - len(start))]), self._closing)

        return encode

    def _render(self, query: str, document: str, instruction: str) -> str:
        try:
            return self._template.render(query, document, instruction)
        except Exception as error:
            problem = f"were refused by the model's template: {error}"
            raise invalid("texts", problem, Reason.CHAT_TEMPLATE_REFUSED) from error

    def _text(self, ids: memoryview) -> str:
        return self._tokenizer.decode(ids.tolist())
