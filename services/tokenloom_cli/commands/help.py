"""Writes --help. typer's own spends half of 80 columns on borders, types and ranges.

A command's or an option's group is its `rich_help_panel`. typer's parameters are typed as Any,
because their classes are private in recent releases.
"""

import shutil
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from tokenloom_service.settings import Group

_MAX_WIDTH, _MAX_TERM = 100, 24
_OTHERS = "Options"

Rows = list[tuple[str, str]]


class Program(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, Rows] = {}
        for name, command in self.commands.items():
            summary = (command.help or "").partition("\n\n")[0]
            sections.setdefault(command.rich_help_panel, []).append((name, summary))  # type: ignore[attr-defined]
        sections[_OTHERS] = [(spelling(option), option.help) for option in options_of(self)]
        text = _page(f"{ctx.command_path} COMMAND [OPTIONS]", self.help, sections)
        formatter.write(f"{text}\n\n{_wrapped(self.epilog or '')}\n")


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        sections = {"Arguments": [(each.metavar, _described(each)) for each in arguments_of(self)]}
        for group, options in grouped(options_of(self)).items():
            sections[group] = [(spelling(option), _described(option)) for option in options]
        formatter.write(_page(usage(self), self.help, sections) + "\n")


def usage(command: Any) -> str:
    def word(argument: Any) -> str:
        name = argument.metavar + "..." * (argument.nargs == -1)
        return str(name) if argument.required else f"[{name}]"

    return " ".join(["tokenloom", command.name, *map(word, arguments_of(command)), "[OPTIONS]"])


def arguments_of(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "argument"]


def options_of(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "option" and not each.hidden]


def grouped(options: Iterable[Any]) -> dict[str, list[Any]]:
    """Options with no group come first, and then each `Group` in its order."""
    groups: dict[str, list[Any]] = {name: [] for name in (_OTHERS, *Group)}
    for option in options:
        groups.setdefault(option.rich_help_panel or _OTHERS, []).append(option)
    return {name: members for name, members in groups.items() if members}


def spelling(option: Any) -> str:
    return str(option.opts[0] if option.is_flag else f"{option.opts[0]} {option.metavar}")


def default_of(parameter: Any) -> str:
    """Empty for a switch, and for a default that only the parameter's help can describe."""
    if (value := parameter.default) is None or value is False:
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)


def _described(parameter: Any) -> str:
    default = default_of(parameter)
    return f"{parameter.help} Default: {default}" if default else str(parameter.help)


def _page(usage: str, description: str | None, sections: Mapping[str, Rows]) -> str:
    """A paragraph of the description that is indented is an example, and is not wrapped."""
    paragraphs = (description or "").split("\n\n")
    parts = [f"Usage: {usage}", *(p if p.startswith(" ") else _wrapped(p) for p in paragraphs)]
    longest = max(len(term) for rows in sections.values() for term, _ in rows)
    indent = " " * (min(longest, _MAX_TERM) + 4)
    for title, rows in sections.items():
        if rows:
            lines = (_row(term, text, indent) for term, text in rows)
            parts.append("\n".join([typer.style(f"{title}:", bold=True), *lines]))
    return "\n\n".join(parts)


def _row(term: str, text: str, indent: str) -> str:
    lead, body = f"  {term}  ", _wrapped(text, indent)
    if len(lead) > len(indent):
        return f"{lead.rstrip()}\n{body}"
    return lead + body[len(lead) :]


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        min(shutil.get_terminal_size().columns, _MAX_WIDTH) - 1,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
