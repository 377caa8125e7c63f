"""Takes a chat's answer apart as it arrives: reasoning, then text, then tool calls."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.text.decode.arguments import reader_for
from tokenloom_worker.text.decode.stops import undecided_from
from tokenloom_worker.text.formats.calls import CallFormat, openings


@dataclass(frozen=True)
class Thinking:
    start: str
    end: str
    begun: bool  # the prompt ends inside a think block


@dataclass(frozen=True)
class Calling:
    form: CallFormat
    names: Sequence[str]
    after_text: bool  # calls may follow text. If False, calls can only begin the answer.
    key: bytes  # the same on every replica. The calls' ids derive from it
    # By tool, then by argument. For a syntax that does not give types itself.
    types: Mapping[str, Mapping[str, frozenset[str]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Frame:
    """The markers around an answer's text. After a close, another message may begin."""

    opens: tuple[str, ...] = ()
    closes: tuple[str, ...] = ()
    # The markers are ordinary text, so they count only after reasoning, and only as a pair.
    plain: bool = False
    enforced: bool = False  # the text follows a format, so nothing in it is a marker


class Reading(NamedTuple):
    """What one answer may hold. The grammar and the splitter both follow from this."""

    thinking: Thinking | None = None
    calling: Calling | None = None
    frame: Frame | None = None


class Splitter:
    """Each state is a method that consumes the buffer, then returns the next state or None.

    White space that may yet turn out to belong to a marker waits in `_blank`, outside the buffer,
    so that a long run of it is not searched again for each token.
    """

    def __init__(
        self, thinking: Thinking | None, calling: Calling | None, frame: Frame | None = None
    ) -> None:
        self.calls = 0
        self.in_calls = False
        self._thinking, self._calling, self._frame = thinking, calling, frame
        self._openings = openings(calling.form, calling.names) if calling else []
        self._opens, self._closes = (frame.opens, frame.closes) if frame else ((), ())
        if frame and frame.plain:
            self._opens = self._closes = ()
        self._buffer = ""
        self._blank: list[str] = []
        self._reasoned = self._closed = False
        self._reader = reader_for(None, {})
        self._state: State = self._message
        if thinking:
            self._state = self._reasoning if thinking.begun else self._before_reasoning

    @property
    def in_reasoning(self) -> bool:
        return self._state == self._reasoning

    def push(self, text: str, delta: pb.Delta, last: bool) -> None:
        self._buffer += text
        while following := self._state(delta):
            self._state = following
        if not last or self.in_calls or self._state == self._gap:
            return
        # An answer that ends inside a marker of several tags leaves those tags out.
        if self._frame and (">" in self._buffer or (self._closed and not self._buffer)):
            self._buffer, self._blank = "", []
        self._restore_blank()
        if self.in_reasoning:
            delta.reasoning += self._take()
        else:
            delta.text += self._take()

    def _before_reasoning(self, delta: pb.Delta) -> "State | None":
        assert self._thinking
        self._hold_blank()
        if self._skip([self._thinking.start]):
            return self._reasoning
        return None if self._thinking.start.startswith(self._buffer) else self._message

    def _reasoning(self, delta: pb.Delta) -> "State | None":
        assert self._thinking
        if not self._reasoned:
            self._buffer = self._buffer.lstrip("\n")
        released, found = self._take_until([self._thinking.end], "\n")
        delta.reasoning += released
        self._reasoned |= bool(released)
        if not found:
            return None
        self._skip([self._thinking.end])
        self._opens = self._frame.opens if self._frame else ()
        return self._gap

    def _gap(self, delta: pb.Delta) -> "State | None":
        """As in the grammar, up to two line breaks belong to the marker."""
        if self._buffer in ("", "\n"):
            return None
        self._buffer = self._buffer.removeprefix("\n").removeprefix("\n")
        return self._message

    def _message(self, delta: pb.Delta) -> "State | None":
        """At the start of a message, where a frame's markers tell what comes next."""
        if not (frame := self._frame):
            return self._answer
        self._hold_blank()
        form = self._calling and self._calling.form
        calls = [*self._openings, *form.first_triggers] if form and form.syntax else []
        reopens = self._thinking and frame.opens and not frame.plain
        thoughts = [self._thinking.start] if self._thinking and reopens else []
        if self._buffer.startswith(tuple(calls)):
            return self._head
        if self._skip(thoughts):
            return self._reasoning
        if self._skip(self._opens):
            self._closes, self._closed = frame.closes, False
            return self._text
        if self._skip(self._closes):
            self._closed = True
            return self._message
        markers = (*calls, *thoughts, *self._opens, *self._closes)
        if not self._buffer or any(marker.startswith(self._buffer) for marker in markers):
            return None
        self._closed = False
        return self._answer

    def _answer(self, delta: pb.Delta) -> "State | None":
        if self._calling and not self._calling.after_text and not self._calling.form.syntax:
            self._hold_blank()
            text = re.sub(r'("[^"]*"?)|\s+', r"\1", self._buffer)
            if text.startswith(tuple(self._openings)):
                return self._head
            if any(opening.startswith(text) for opening in self._openings):
                return None
        self._restore_blank()
        return self._text

    def _text(self, delta: pb.Delta) -> "State | None":
        calls = self._openings if self._calling and self._calling.after_text else []
        closes = () if self._frame and self._frame.enforced else self._closes
        if not (calls or closes):
            delta.text += self._take()
            return None
        released, found = self._take_until([*calls, *closes], " \n")
        delta.text += released
        if not found:
            return None
        if self._buffer.startswith(tuple(calls)):
            return self._head
        self._closed = self._skip(closes)
        if self._frame and self._frame.plain:
            self._opens = self._closes = ()
        return self._message

    def _head(self, delta: pb.Delta) -> "State | None":
        """The grammar has ensured the syntax, so all that matters here is the next name."""
        assert self._calling
        self.in_calls, form = True, self._calling.form
        if not (match := form.head_pattern.search(self._buffer)):
            return None
        self._take(match.end())
        digest = hashlib.sha256(self._calling.key + b"%d" % self.calls).hexdigest()
        delta.tool_calls.add(index=self.calls, id=f"call_{digest[:24]}", name=match[1])
        self.calls += 1
        arguments = form.syntax.arguments if form.syntax else None
        self._reader = reader_for(arguments, self._calling.types.get(match[1], {}))
        return self._arguments

    def _arguments(self, delta: pb.Delta) -> "State | None":
        if piece := self._reader.push(self._take()):
            call = delta.tool_calls[-1] if delta.tool_calls else delta.tool_calls.add()
            call.index, call.arguments = self.calls - 1, call.arguments + piece
        self._buffer = self._reader.rest or ""
        return None if self._reader.rest is None else self._head

    def _take(self, count: int | None = None) -> str:
        taken = self._buffer[:count]
        self._buffer = self._buffer[len(taken) :]
        return taken

    def _skip(self, markers: Sequence[str]) -> bool:
        """Drops the marker that begins the buffer, if one does, and the white space before it."""
        marker = next(filter(self._buffer.startswith, markers), "")
        if marker:
            self._buffer, self._blank = self._buffer[len(marker) :], []
        return bool(marker)

    def _hold_blank(self) -> None:
        self._blank.append(self._take(len(self._buffer) - len(self._buffer.lstrip())))

    def _restore_blank(self) -> None:
        self._buffer, self._blank = "".join(self._blank) + self._buffer, []

    def _take_until(self, markers: Sequence[str], padding: str) -> tuple[str, bool]:
        """The text that surely precedes a marker and its padding, and whether a marker is next."""
        found = [at for marker in markers if (at := self._buffer.find(marker)) >= 0]
        taken = self._take(min(found) if found else undecided_from(self._buffer, markers))
        if released := taken.rstrip(padding):
            released, self._blank = "".join(self._blank) + released, []
        self._blank.append(taken[len(taken.rstrip(padding)) :])
        return released, bool(found)


State = Callable[[pb.Delta], "State | None"]
