"""Joins the command line, the variables and the config file into what `serve` is to run."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenloom_cli.config.deployments import Deployment, Splitter
from tokenloom_cli.config.settings import Scaling
from tokenloom_cli.options import build
from tokenloom_cli.processes.service import require_torch
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import MeshAccess, Scope, Traced, option_names
from tokenloom_store.settings import StoreSettings
from tokenloom_worker.settings import DEFAULT_MODEL, NO_TOKENIZER, WorkerSettings

if TYPE_CHECKING:  # pydantic would slow down every start that has no file
    from tokenloom_cli.config.file import ConfigFile, Place


@dataclass(frozen=True)
class Plan:
    values: dict[str, Any]  # of every option, as the services other than workers get them
    deployments: list[Deployment]
    default_model: str | None  # for requests that name none, where the gateway could not tell


@dataclass
class Invocation:
    """A model's own entry comes first, then a flag, a variable, and the top of the file."""

    models: Sequence[str]
    values: Mapping[str, Any]  # from flags and variables, with a default for every other option
    given: Collection[str] = ()  # the options that have no mere default there
    config: Path | None = None
    _splitter: Splitter = field(default_factory=Splitter)
    _first: dict[str, Any] | None = None  # the values at the start
    _token: dict[str, Any] = field(default_factory=dict)

    def plan(self) -> Plan:
        """Reads the file anew. After the first call, it refuses what a reload cannot change."""
        file = self._read()
        from_file = {k: v for k, v in (file.options if file else {}).items() if k not in self.given}
        values = {**self.values, **from_file}
        if self._first is None:
            with _blaming(file):
                self._check_and_keep(values)
        elif file:
            self._refuse_changes(values, file)
        values |= self._token
        deployments, default_model = list[Deployment](), None
        entries, names = self._entries(file, values), set[str]()
        for index, entry in enumerate(entries):
            is_listed = file and file.models is not None
            with _blaming(file, ("models", index) if is_listed else None):
                own = _inherited(values, entry, index, len(entries)) | entry
                settings, scaling = _settings(own), build(Scaling, own)
                _claim(names, settings, all_names=bool(own["name"]))
                made = self._splitter.deployments(settings, scaling.workers, scaling.idle_seconds())
                deployments += made
            # A gateway knows the base of batched adapters, if there is no other model.
            if not index and settings.adapters and (len(deployments) > 1 or not file):
                default_model = deployments[0].name
        return Plan(values, deployments, default_model)

    def _read(self) -> "ConfigFile | None":
        if not self.config:
            return None
        from tokenloom_cli.config.file import ConfigFile

        return ConfigFile(self.config)

    def _check_and_keep(self, values: dict[str, Any]) -> None:
        build(Traced, values).collector()
        if not (storage := build(StoreSettings, values)).stores_nothing:
            storage.retention_seconds()
        # The token's file is read once, or later workers could get a token that the mesh lacks.
        self._token = {"mesh_token": build(MeshAccess, values).mesh_token, "mesh_token_file": None}
        self._first = dict(values)

    def _refuse_changes(self, values: Mapping[str, Any], file: "ConfigFile") -> None:
        from tokenloom_cli.config.schema import FIXED

        assert self._first
        if changed := [name for name in FIXED if values[name] != self._first[name]]:
            cause = f"{', '.join(changed)} cannot change while serve runs: undo that, or restart it"
            if changed[0] in file.options:
                raise file.error((changed[0],), cause)
            raise ServiceError(f"{file.path}: {cause}")

    def _entries(
        self, file: "ConfigFile | None", values: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        if file and file.models is not None:
            if self.models:
                raise ServiceError(f"{file.path} lists the models, so give no MODEL beside it")
            return file.models
        # Read here, because typer would split a path at its spaces.
        if named := list(filter(None, self.models or [os.environ.get("TOKENLOOM_MODEL", "")])):
            return [{"model": model} for model in named]
        if file:
            raise ServiceError(f"{file.path} has no `models:`. To serve none, write `models: []`")
        if values["upstream"] is not None:
            raise ServiceError("--upstream needs MODEL, the name that the model has there")
        return [{"model": DEFAULT_MODEL}]


def _blaming(
    file: "ConfigFile | None", entry: "Place | None" = None
) -> AbstractContextManager[None]:
    return file.blaming(entry) if file else nullcontext()


def _inherited(
    values: Mapping[str, Any], entry: Mapping[str, Any], index: int, count: int
) -> dict[str, Any]:
    inherited = dict(values)
    if index:
        inherited["adapters"] = None  # they are the first model's
    if "upstream" in entry:  # what the other models load with does not concern it
        engine = option_names(WorkerSettings, Scope.OWN_ENGINE)
        inherited |= {name: getattr(WorkerSettings, name) for name in engine} | {"workers": 1}
        if values["upstream"] not in (None, entry["upstream"]):
            inherited["upstream_api_key"] = None  # it belongs to another server
    shares_one = "tokenizer" not in entry and values["tokenizer"] not in (None, "", NO_TOKENIZER)
    if values["upstream"] is not None and count > 1 and shares_one:
        raise ServiceError("--tokenizer suits one MODEL: give each its own in a --config file")
    return inherited


def _settings(values: dict[str, Any]) -> WorkerSettings:
    written = values.get("model_as_written")
    if values["upstream"] is None:
        require_torch()
    elif values["workers"] > 1:
        raise ServiceError(
            "--workers cannot be used with --upstream: they would all share that one server. For "
            "replicas, run a registry, a gateway, and `tokenloom worker` for each server."
        )
    elif values["adapters"]:
        raise ServiceError(
            "--adapters and --lora-adapters cannot be used with --upstream: give each as a MODEL"
        )
    elif written:  # it is a name on the other server, and no path
        return build(WorkerSettings, values, model=written)
    settings = build(WorkerSettings, values)
    if written and not settings.name and "," not in written:  # `name` is split at commas
        return replace(settings, name=",".join(replace(settings, model=written).names()))
    return settings


def _claim(taken: set[str], settings: WorkerSettings, all_names: bool) -> None:
    """Aliases that nobody chose may be shared. A request for such an alias is ambiguous."""
    own = settings.names() if all_names else settings.names()[:1]
    for name in (*own, *(names[0] for names in settings.adapter_names().values())):
        if name in taken:
            raise ServiceError(
                f"two models would be named {name}. A --name suits a single model, "
                "and --workers sets the number of replicas."
            )
        taken.add(name)
