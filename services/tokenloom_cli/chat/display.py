"""Shows an answer as it arrives."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown

from tokenloom.v1.generate_pb2 import Delta

Show = Callable[[Delta], None]

# A model's output must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Without HTML and link definitions, which rich would leave out.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable("reference")


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


def remark(text: str, end: str = "\n") -> None:
    """Not part of an answer, so not on stdout."""
    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
    console.print(printable(text), style="dim", end=end)


@contextmanager
def as_plain_text() -> Iterator[Show]:
    def show(delta: Delta) -> None:
        _show_reasoning(delta)
        print(printable(delta.text), end="", flush=True)

    try:
        yield show
    finally:
        print(flush=True)


@contextmanager
def as_markdown() -> Iterator[Show]:
    """Only the last block is redrawn, so that a long answer scrolls like any other output."""
    console, pending = Console(), ""
    live = Live(get_renderable=lambda: _markdown(pending), console=console, refresh_per_second=15)

    def show(delta: Delta) -> None:
        nonlocal pending
        _show_reasoning(delta)
        if delta.text and not live.is_started:
            console.print()
            live.start()
        pending += printable(delta.text)
        if "\n" in delta.text:
            finished, pending = _split_off_last_block(pending)
            if finished.strip():
                console.print(_markdown(finished), "")

    try:
        yield show
    finally:
        live.stop()


def _show_reasoning(delta: Delta) -> None:
    if delta.reasoning and sys.stderr.isatty():
        remark(delta.reasoning, end="")


def _split_off_last_block(text: str) -> tuple[str, str]:
    whole_lines = text[: text.rfind("\n") + 1]
    starts = [token.map[0] for token in _PARSER.parse(whole_lines) if token.map and not token.level]
    lines, last = text.split("\n"), max(starts, default=0)
    return "\n".join(lines[:last]), "\n".join(lines[last:])


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)  # a link's address is shown, not hidden behind it
    markdown.parsed = _PARSER.parse(text)
    for child in (child for token in markdown.parsed for child in token.children or ()):
        if child.type == "softbreak":  # a model means its line breaks
            child.type = "hardbreak"
    return markdown
