"""The keys of a config file, made from the settings classes that make the flags."""

import dataclasses
import difflib
import re
from collections.abc import Iterable
from types import GenericAlias
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, create_model
from pydantic_core import ErrorDetails

from tokenloom_cli.config.settings import Joining, Scaling
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_registry.settings import RegistrySettings
from tokenloom_service.settings import Scope
from tokenloom_store.settings import StoreSettings
from tokenloom_worker.settings import WorkerSettings

Option = dataclasses.Field[Any]


def _options_of(*classes: Any) -> dict[str, Option]:
    """As on the command line, the first class that has an option decides what it is."""
    found: dict[str, Option] = {}
    for field in (field for cls in classes for field in dataclasses.fields(cls)):
        if field.metadata and Scope.SET_BY_SERVE not in field.metadata["scope"]:
            found.setdefault(field.name, field)
    return found


OPTIONS = _options_of(GatewaySettings, WorkerSettings, StoreSettings, Scaling, Joining)
# Those of the services that a reload leaves running.
FIXED = _options_of(GatewaySettings, StoreSettings, RegistrySettings, Joining)
_OF_THE_MESH = _options_of(RegistrySettings)
MODEL_OPTIONS = {
    name: field
    for name, field in _options_of(WorkerSettings, Scaling).items()
    if name not in _OF_THE_MESH
}


def _checked_text(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line of printable text")
    if re.search(r"\$\{\w+.*\}", text):  # as a secret, anyone could guess it
        raise ValueError("must be the value itself: variables are not expanded")
    return text


def _joined(items: Any) -> Any:
    if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        return items
    if any("," in item for item in items):
        raise ValueError("cannot have a comma within an item of its list")
    return ",".join(items)


def _by_name(adapters: Any) -> Any:
    """Adapters that are written as for the flag are kept under the empty name."""
    text = _joined(adapters)
    return {} if not text else {"": text} if isinstance(text, str) else adapters


_Text = Annotated[str, Field(min_length=1), AfterValidator(_checked_text)]


def _annotation(option: Option) -> Any:
    """None is left out, so a blank is refused: `api_keys:` must not open the gateway."""
    details = option.metadata["typer"]
    if option.name == "adapters":
        return Annotated[dict[str, _Text], BeforeValidator(_by_name)]
    if details.get("metavar", "").endswith(",..."):
        return Annotated[_Text, BeforeValidator(_joined)]
    if (kind := _kind(option)) in (int, float):
        finite: dict[str, Any] = {"allow_inf_nan": False} if kind is float else {}
        return Annotated[kind, Field(ge=details.get("min"), le=details.get("max"), **finite)]
    return kind if kind is bool or get_origin(kind) is Literal else _Text


def _kind(option: Option) -> Any:
    optional = type(None) in get_args(option.type)
    return get_args(option.type)[0] if optional else option.type


def _model(name: str, options: dict[str, Option], **own: Any) -> Any:
    fields: dict[str, Any] = {key: (_annotation(each), None) for key, each in options.items()}
    config = ConfigDict(extra="forbid", str_strip_whitespace=True, protected_namespaces=())
    return create_model(name, __config__=config, **fields, **own)


Entry = _model("Entry", MODEL_OPTIONS, model=(_Text, ...))
_Entries = GenericAlias(list, Entry)
File = _model(
    "File", OPTIONS, model=(_Text, None), models=(_Entries, None), version=(Literal["1"], "1")
)


def cause_of(error: ErrorDetails) -> str:
    """Quotes no value, since a slip can put a secret anywhere."""
    path = error["loc"]
    in_entry = path[0] == "models" and len(path) > 2
    key, kind = str(path[2] if in_entry else path[0]), error["type"]
    if kind in ("extra_forbidden", "invalid_key"):
        return _unknown(key, in_entry)
    if kind == "missing":
        return "this entry has no model, which is a hub id, a folder or a GGUF file"
    if key == "models":
        return "models must be a list, whose entries each begin with `- model:` or `- name:`"
    if key == "version":
        return "this release reads only version 1. Upgrade tokenloom, or correct the version"
    if kind == "value_error":
        return f"{key} {error['ctx']['error']}"
    if key == "adapters":
        return "adapters must be lines of `NAME: PATH_OR_ID`"
    if error["input"] in (None, "", []):
        return f"{key} is blank: give it a value, or leave it out"
    return f"{key} must be {_expected(OPTIONS.get(key), error['input'])}"


def _unknown(key: str, in_entry: bool) -> str:
    if in_entry and key in File.model_fields:
        return f"{key} is not a model's own option: move it to the top of the file"
    if nearest := _nearest(key, (Entry if in_entry else File).model_fields):
        return f"unknown option: did you mean {nearest}?"
    if in_entry and (nearest := _nearest(key, File.model_fields)):
        return f"unknown option: did you mean {nearest}, at the top of the file?"
    return "unknown option. `tokenloom serve --help` lists them"


def _nearest(word: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower()[:100], list(names), n=1)), None)


def _expected(option: Option | None, given: object) -> str:
    kind = _kind(option) if option else str
    if kind is bool:
        return "true or false"
    if get_origin(kind) is Literal:
        nearest = _nearest(given, get_args(kind)) if isinstance(given, str) else None
        return (
            f"one of {', '.join(get_args(kind))}{f': did you mean {nearest}?' if nearest else ''}"
        )
    if option and kind in (int, float):
        low, high = map(option.metadata["typer"].get, ("min", "max"))
        bounds = f" from {low} to {high}" if high is not None else f", at least {low}"
        return f"a {'whole ' * (kind is int)}number{bounds * (low is not None)}"
    return "one piece of text, in quotes if it begins with a symbol"
