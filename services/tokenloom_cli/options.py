"""Turns settings classes into command-line options and TOKENLOOM_* variables."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer

from tokenloom_service.settings import Scope

Settings = TypeVar("Settings")
Command = TypeVar("Command", bound=Callable[..., None])

_METAVARS: dict[object, str] = {int: "N", float: "SECONDS", Path: "FILE", str: "TEXT"}


def with_options(
    *classes: Any, only: Scope = Scope.SERVICE, without: Scope = Scope.SERVICE
) -> Callable[[Command], Command]:
    """Gives a command's `**values` an option for each field that has the scope `only`, and not
    the scope `without`. An option that the command already has stays as it is."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = {n: p for n, p in signature.parameters.items() if p.kind != p.VAR_KEYWORD}
        for field in (field for cls in classes for field in _option_fields(cls)):
            scope = field.metadata["scope"]
            if only in scope and not without & scope:
                parameters.setdefault(field.name, _parameter(field))
        command.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: p.annotation for name, p in parameters.items()}
        return command

    return decorate


def flag(name: str, **details: Any) -> Any:
    """The option for a parameter called `name`, with its variable."""
    details["envvar"] = _variable(name, details)
    return typer.Option(f"--{name.replace('_', '-')}", **details)


def model_argument(help: str) -> Any:
    return typer.Argument(help=help, metavar="MODEL", envvar="TOKENLOOM_MODEL")


def build(cls: type[Settings], values: Mapping[str, Any], **overrides: Any) -> Settings:
    names = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    return cls(**{name: value for name, value in values.items() if name in names} | overrides)


def given_as_flags(cls: Any, values: Mapping[str, Any]) -> set[str]:
    """Variables do not count: they are probably those that a running mesh was started with."""
    changed = {name for name, value in values.items() if value != getattr(cls, name)}
    return {name for name in changed if _variable(name, {}) not in os.environ}


def as_environment(settings: Any) -> dict[str, str]:
    """The variables that give a child these settings. Unlike flags, `ps` does not show them."""
    fields = _option_fields(settings)
    values = {_variable(f.name, f.metadata["typer"]): getattr(settings, f.name) for f in fields}
    return {name: str(value) for name, value in values.items() if value is not None}


def empty_flags(settings: Any) -> list[str]:
    """What `as_environment` cannot pass on, since an empty variable counts as unset."""
    empty = (f.name for f in _option_fields(settings) if getattr(settings, f.name) == "")
    return [f"--{name.replace('_', '-')}=" for name in empty]


def _option_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.metadata]


def _variable(name: str, details: Mapping[str, Any]) -> str:
    return str(details.get("envvar", f"TOKENLOOM_{name.upper()}"))


def _metavar(kind: Any) -> str | None:
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    return _METAVARS.get(next(iter(get_args(kind)), kind))  # the first of `int | None`


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    option = flag(field.name, **{"metavar": _metavar(field.type), **field.metadata["typer"]})
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[field.type, option],
    )
