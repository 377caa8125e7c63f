"""What can become of another tool's flag: it is mapped, noted as pointless, or refused."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tokenloom._process import ServiceError


@dataclass
class Translation:
    arguments: list[str]
    defaults: dict[str, Any] = field(default_factory=dict)  # which our flags and variables override
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


# Takes the flag as it was spelt, and its value.
Apply = Callable[[Translation, str, str], object]


@dataclass(frozen=True)
class Rule:
    apply: Apply
    switch: bool = False  # it takes no value
    repeats: bool = False  # its values are joined with commas


def becomes(option: str, convert: Callable[[str], Any] = str, **details: bool) -> Rule:
    def apply(translation: Translation, flag: str, value: str) -> None:
        translation.defaults[option] = convert(value)

    return Rule(apply, **details)


def pointless(why: str, switch: bool = False) -> Rule:
    return Rule(lambda t, flag, _: t.notes.append(f"note: {flag} has no effect: {why}"), switch)


def refused(why: str, unless: Sequence[str] = (), switch: bool = False) -> Rule:
    def apply(translation: Translation, flag: str, value: str) -> None:
        if value.lower() not in unless:
            raise ServiceError(f"{flag}{'' if switch else f' {value}'} is not supported: {why}")

    return Rule(apply, switch)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ServiceError(message)


def parse(
    rules: Mapping[str, Rule], arguments: Sequence[str], abbreviations: bool
) -> tuple[dict[str, str], list[str]]:
    """The values by key of `rules`, which lists a flag's spellings; and all other arguments."""
    parser = _Parser(add_help=False, allow_abbrev=abbreviations)
    for spellings, rule in rules.items():
        how: dict[str, Any] = {"action": "append"}
        if rule.switch:
            how = {"action": "append_const", "const": "true"}
        parser.add_argument(*spellings.split(), dest=spellings, **how)
    found, rest = parser.parse_known_args(arguments)
    given = {key: values for key, values in vars(found).items() if values}
    return {key: ",".join(v) if rules[key].repeats else v[-1] for key, v in given.items()}, rest


def apply_all(rules: Mapping[str, Rule], given: Mapping[str, str], to: Translation) -> Translation:
    for key, value in given.items():
        flag = key.split()[0]
        try:
            rules[key].apply(to, flag, value)
        except (ValueError, TypeError) as error:
            raise ServiceError(f"{flag} cannot be {value!r}: {error}") from error
    return to
