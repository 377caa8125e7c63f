"""Guides that keep an answer within a grammar, and its reasoning within a budget."""

import json
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenloom.internal.rpc.failures import invalid
from tokenloom_worker.engine.sequence import Guide, GuideError
from tokenloom_worker.text.decode.splitter import Thinking
from tokenloom_worker.text.grammar.answer import Grammar
from tokenloom_worker.text.grammar.trial import LIMITS, GrammarTrials, Verdict, shorten_error
from tokenloom_worker.text.tokenizer import Tokenizer

# Limits on processor time, since the whole batch waits for each mask. A usual mask takes < 1 ms.
_SECONDS_PER_MASK, _SPARE_SECONDS = 0.02, 1.0
_KEPT_MATCHERS = 16


class Guides:
    """Compiles grammars for one vocabulary. `markers` are control tokens that count as text."""

    def __init__(
        self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], markers: Collection[str]
    ) -> None:
        self._vocabulary = _Vocabulary(tokenizer, size, end_ids, markers)
        self._tokenizer, self._size, self._markers = tokenizer, size, set(markers)
        self._end_ids = list(end_ids)
        self._trials = GrammarTrials()
        self._lock = threading.Lock()
        self._matchers: dict[str, LLMatcher] = {}  # least recently used first

    def with_markers(self, markers: Collection[str]) -> "Guides":
        """Guides for the same tokenizer. The trials are shared, since they use no vocabulary."""
        if set(markers) == self._markers:
            return self
        other = Guides(self._tokenizer, self._size, self._end_ids, markers)
        other._trials = self._trials
        return other

    def warm_up(self) -> LLTokenizer:
        """Builds llguidance's tokenizer, which holds the GIL, so that no request has to."""
        with self._lock:
            return self._vocabulary.for_llguidance

    def failed_parts(self, grammar: Grammar, max_seconds: float) -> dict[str, Verdict]:
        """Verdicts by field, up to the first timeout or crash. Call this off the event loop."""
        failed = {}
        for field, part in () if grammar.whole in self._matchers else grammar.parts.items():
            verdict = self._trials.judge(part, max_seconds)
            max_seconds -= verdict.seconds
            if verdict.problem or verdict.timed_out:
                failed[field] = verdict
            if verdict.timed_out or verdict.crashed:
                break
        return failed

    def judge_schema(self, schema: dict[str, Any], max_seconds: float) -> Verdict:
        """Call this off the event loop."""
        return self._trials.judge(json.dumps({"grammars": [{"json_schema": schema}]}), max_seconds)

    def following(self, grammar: Grammar, field: str) -> Guide:
        """`grammar` must have no failed parts. `field` is blamed if the whole fails to compile."""
        try:
            return _GrammarGuide(self._compile(grammar.whole).deep_copy(), self._end_ids)
        except GuideError as error:
            raise invalid(field, f"cannot be enforced: {error}") from error

    def may_start_with_a_space(self, grammar: Grammar) -> bool:
        """Call this only after `following` has accepted the grammar."""
        mask = np.frombuffer(self._compile(grammar.whole).deep_copy().compute_bitmask(), np.uint8)
        return bool(np.unpackbits(mask, bitorder="little")[self._vocabulary.spaced_ids].any())

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = self._matchers.get(grammar) or self._new_matcher(grammar)
        with self._lock:
            self._matchers.pop(grammar, None)
            self._matchers[grammar] = matcher
            if len(self._matchers) > _KEPT_MATCHERS:
                del self._matchers[next(iter(self._matchers))]
        return matcher

    def _new_matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.warm_up(), grammar, log_level=0, limits=LIMITS)
        _check(trial := matcher.deep_copy())
        trial.compute_bitmask()  # this vocabulary may have no token that fits
        _check(trial)
        return matcher


class _GrammarGuide:
    def __init__(self, matcher: LLMatcher, end_ids: list[int]) -> None:
        self._matcher = matcher
        self._end_ids = end_ids
        self._allowance = _SPARE_SECONDS

    def allowed(self) -> NDArray[np.uint8]:
        started = time.thread_time()
        mask = bytearray(self._matcher.compute_bitmask())
        _check(self._matcher)
        self._allowance += _SECONDS_PER_MASK - (time.thread_time() - started)
        self._allowance = min(self._allowance, _SPARE_SECONDS)
        if self._allowance < 0:
            raise GuideError(f"it takes more than {_SECONDS_PER_MASK * 1000:g} ms for each token")
        may_end = self._matcher.is_accepting()  # llguidance knows only the first end token
        for byte, bit in (divmod(id_, 8) for id_ in self._end_ids):
            mask[byte] = mask[byte] & ~(1 << bit) | may_end << bit
        if not (allowed := np.frombuffer(mask, np.uint8)).any():
            raise GuideError("this model has no token that fits next")
        return allowed

    def advance(self, token_id: int) -> None:
        if token_id not in self._end_ids:
            self._matcher.consume_token(token_id)
            _check(self._matcher)


class ReasoningBudget:
    """Writes the end of a think block that is still open after `budget` tokens."""

    def __init__(
        self, budget: int, thinking: Thinking, tokenizer: Tokenizer, inner: Guide | None
    ) -> None:
        self._left = budget
        self._thinking = thinking
        self._tokenizer = tokenizer
        self._inner = inner
        self._closing = deque(tokenizer.encode(thinking.end))
        self._written = bytearray(thinking.start.encode() if thinking.begun else b"")
        self._watching = True

    def allowed(self) -> NDArray[np.uint8] | None:
        inner: NDArray[np.uint8] | None = self._inner.allowed() if self._inner else None
        if not self._due:
            return inner
        byte, bit = divmod(self._closing[0], 8)
        if inner is not None and not inner[byte] >> bit & 1:
            return inner  # a grammar may want a character finished first
        only = np.zeros(self._tokenizer.size // 8 + 1, np.uint8)
        only[byte] = 1 << bit
        return only

    def advance(self, token_id: int) -> None:
        if self._inner:
            self._inner.advance(token_id)
        if not self._watching:
            return
        if self._due and token_id == self._closing[0]:
            self._closing.popleft()
        self._left -= 1
        self._written += self._tokenizer.token_bytes(token_id)
        start, text = self._thinking.start.encode(), self._written.lstrip()
        may_think = start.startswith(text[: len(start)])
        self._watching = bool(
            may_think and self._closing and self._thinking.end.encode() not in text
        )

    @property
    def _due(self) -> bool:
        opened = self._watching and self._thinking.start.encode() in self._written
        return opened and self._left <= 0


class _Vocabulary:
    """The tokens as the detokenizer spells them, so that a grammar judges the text that is sent."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int], markers: Collection[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._silent = {i for i, text in tokenizer.control_tokens.items() if text not in markers}
        self._silent.update(end_ids)
        self.eos_token_id = end_ids[0]

    @cached_property
    def for_llguidance(self) -> LLTokenizer:
        spelt = [self._tokenizer.token_bytes(id_) for id_ in range(self._size)]
        # llguidance takes a leading 0xFF, which no UTF-8 has, to mark a special token.
        special = {i for i, t in enumerate(spelt) if i in self._silent or not t or b"\xff" in t}
        self.special_token_ids = sorted(special)
        self.tokens = [b"<[%d]>" % i if i in special else t for i, t in enumerate(spelt)]
        self._ids = {token: id_ for id_, token in enumerate(spelt) if id_ not in special}
        self.spaced_ids = [id_ for id_, token in enumerate(self.tokens) if token.startswith(b" ")]
        return LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that a grammar forces.

        Where possible, it uses the model's usual tokens.
        """
        ids = self._tokenizer.encode(text.decode(errors="replace"))
        usable = all(id_ < self._size and id_ not in self._silent for id_ in ids)
        if usable and b"".join(self.tokens[id_] for id_ in ids) == text:
            return ids
        ids, longest = [], 4 * self._tokenizer.longest_token_chars
        while piece := next(
            (p for n in range(longest, 0, -1) if (p := text[:n]) in self._ids), None
        ):
            ids.append(self._ids[piece])
            text = text[len(piece) :]
        return ids


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GuideError(shorten_error(matcher.get_error()))
