"""Turns tokens into text one at a time."""

from collections.abc import Collection, Sequence

from tokenloom_worker.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 6
# Bounds the work per token when a model writes nothing but invalid bytes.
_MAX_PENDING_TOKENS = 64
_BROKEN = "\ufffd"


class Detokenizer:
    """Decodes each token after a few earlier tokens, on which SentencePiece's spaces depend."""

    def __init__(
        self, tokenizer: Tokenizer, preceding: Sequence[int] = (), markers: Collection[str] = ()
    ) -> None:
        """`markers` are the control tokens that are spelt out, like text."""
        self._tokenizer = tokenizer
        self._markers = markers
        tail = preceding[-4 * _CONTEXT_TOKENS :]
        self._restart([id_ for id_ in tail if id_ not in tokenizer.control_tokens])

    def push(self, token_id: int) -> str:
        """The text that this token completes. Control tokens have none."""
        if (control := self._tokenizer.control_tokens.get(token_id)) is not None:
            return self.flush() + control if control in self._markers else ""
        self._pending.append(token_id)
        text = self._pending_text()
        if text.endswith(_BROKEN) and len(self._pending) < _MAX_PENDING_TOKENS:
            whole = text.rstrip(_BROKEN)[self._released :]
            self._released += len(whole)
            return whole
        return self._release(text)

    def flush(self) -> str:
        """Whatever is held back, with U+FFFD for an unfinished character."""
        return self._release(self._pending_text()) if self._pending else ""

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Byte fallback voids a whole run of bytes, context included, if the run ends badly.
        return self._tokenizer.decode(self._pending)

    def _release(self, text: str) -> str:
        rest = text[self._released :]
        self._restart(self._context + self._pending)
        return rest

    def _restart(self, earlier: list[int]) -> None:
        context = earlier[-_CONTEXT_TOKENS:]
        # The context must hold whole characters only.
        while _BROKEN in (text := self._tokenizer.decode(context)):
            context = context[1:] or self._tokenizer.anchor
        self._context, self._context_text = context, text
        self._pending: list[int] = []
        self._released = 0  # characters of the pending tokens' text
