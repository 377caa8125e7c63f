"""What can become of another tool's flag: it is mapped, noted as pointless, or refused."""

import argparse
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tokenloom_service.process import ServiceError


@dataclass
class Translation:
    command: str
    rest: list[str]  # arguments that are ours already
    options: dict[str, Any] = field(default_factory=dict)  # from flags, under our names
    defaults: dict[str, Any] = field(default_factory=dict)  # which our own variables override
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> list[str]:
        flags = [
            f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
            for name, value in self.options.items()
            if name != "model"
        ]
        separator = [] if "--" in self.rest else ["--"]
        model = [*separator, self.options["model"]] if "model" in self.options else []
        return [self.command, *flags, *self.rest, *model]


SEPARATOR = "\0"  # which no argument can hold

# Takes the flag as it was spelt, and its value.
Apply = Callable[[Translation, str, str], object]


@dataclass(frozen=True)
class Rule:
    apply: Apply
    switch: bool = False  # it takes no value
    repeats: bool = False  # its values are joined with commas
    several: bool = False  # it takes every value up to the next flag, joined with SEPARATOR


def becomes(option: str, convert: Callable[[str], Any] = str, **details: bool) -> Rule:
    def apply(translation: Translation, flag: str, value: str) -> None:
        translation.options[option] = details.get("switch") or convert(value)

    return Rule(apply, **details)


def pointless(why: str, switch: bool = False) -> Rule:
    return Rule(lambda t, flag, _: t.notes.append(f"note: {flag} has no effect: {why}"), switch)


def all_pointless(why_by_names: Mapping[str, str], switch: bool = False) -> dict[str, Rule]:
    """Each key lists the names of flags, without dashes and separated by spaces."""
    return {
        f"--{name}": pointless(why, switch)
        for names, why in why_by_names.items()
        for name in names.split()
    }


def refused(why: str, unless: Sequence[str] = (), switch: bool = False) -> Rule:
    def apply(translation: Translation, flag: str, value: str) -> None:
        if value and value.lower() not in unless:
            raise ServiceError(f"{flag}{'' if switch else f' {value}'} is not supported: {why}")

    return Rule(apply, switch)


def json_list(array: str) -> str:
    """Its items, joined with commas."""
    if not isinstance(items := json.loads(array), list):
        raise ValueError("it must be a JSON array")
    return ",".join(items)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ServiceError(message)


def parse(
    rules: Mapping[str, Rule], arguments: Sequence[str], ours: Collection[str], abbreviations: bool
) -> tuple[dict[str, str], list[str]]:
    """The values by key of `rules`, which lists a flag's spellings; and all other arguments.

    `ours` are our own flags that take a value, which may look like one of theirs.
    """
    end = arguments.index("--") if "--" in arguments else len(arguments)
    theirs: list[str] = []
    for word in arguments[:end]:
        if theirs and theirs[-1] in ours:
            theirs[-1] += f"={word}"
        else:
            theirs.append(word)
    parser = _Parser(add_help=False, allow_abbrev=abbreviations)
    for spellings, rule in rules.items():
        how: dict[str, Any] = {"action": "append"}
        if rule.switch:
            how = {"action": "append_const", "const": "true"}
        elif rule.several:
            how = {"action": "extend", "nargs": "+"}
        parser.add_argument(*spellings.split(), dest=spellings, **how)
    found, rest = parser.parse_known_args(theirs)
    rest += arguments[end:]
    given = {key: values for key, values in vars(found).items() if values}
    return {key: _joined(rules[key], values) for key, values in given.items()}, rest


def _joined(rule: Rule, values: list[str]) -> str:
    if rule.several:
        return SEPARATOR.join(values)
    return ",".join(values) if rule.repeats else values[-1]


def apply_all(rules: Mapping[str, Rule], given: Mapping[str, str], to: Translation) -> Translation:
    for key in filter(given.__contains__, rules):  # in the table's order
        flag, value = key.split()[0], given[key]
        try:
            rules[key].apply(to, flag, value)
        except (ValueError, TypeError) as error:
            shown = value.replace(SEPARATOR, " ")
            raise ServiceError(f"{flag} cannot be {shown!r}: {error}") from error
    return to
