"""Drafts speculative tokens: finds the latest tokens earlier in the text, and copies what followed.

A draft only lets a step compute further. Each token is still sampled as it would be with no draft.
"""

from collections.abc import Iterator, Sequence

_SEARCHED_LENGTHS = (1, 2, 3, 4, 6, 9)
_LONG_MATCH = 12  # longer matches count as equally good
_PRIOR_WEIGHT = 3


class Drafter:
    """N-gram speculation. It learns its acceptance rate from every new token, drafted or not."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._text = "".join(map(chr, token_ids))  # a character for each token, for str.rfind
        # By the length of the match. Before any evidence, a longer match is trusted more.
        self._hits = [_PRIOR_WEIGHT * n / (n + 5) for n in range(_LONG_MATCH + 1)]
        self._tries = [_PRIOR_WEIGHT] * (_LONG_MATCH + 1)
        self._source = 0  # the position of the token that followed the match
        self._matched = 0
        self._search()

    def draft(self, token_ids: Sequence[int], most: int, min_acceptance: float) -> list[int]:
        """Up to `most` guesses, whose chance of all being right is at least `min_acceptance`."""
        for token_id in token_ids[len(self._text) :]:
            self._learn(chr(token_id))
        draft: list[int] = []
        period = len(self._text) - self._source
        for chance in self.chances(most):
            if chance < min_acceptance:
                break
            draft.append(token_ids[self._source + len(draft) % period])
        return draft

    def chances(self, most: int) -> Iterator[float]:
        """For each guess of the latest draft, the chance that it and all before it are right."""
        chance = 1.0
        for index in range(most if self._matched else 0):
            matched = min(self._matched + index, _LONG_MATCH)
            chance *= self._hits[matched] / self._tries[matched]
            yield chance

    def _learn(self, token: str) -> None:
        hit = self._matched > 0 and self._text[self._source] == token
        self._hits[self._matched] += hit
        self._tries[self._matched] += 1
        self._text += token
        if hit:
            self._source, self._matched = self._source + 1, min(self._matched + 1, _LONG_MATCH)
        else:
            self._search()

    def _search(self) -> None:
        """Finds the longest suffix of the text that also occurs earlier."""
        self._source = self._matched = 0
        end = len(self._text) - 1
        for length in _SEARCHED_LENGTHS:
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            self._source = end = start + length
            self._matched = length
