"""The part of the mesh that a key with `models` can see and use."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy

from tokenloom import TokenloomError
from tokenloom.internal.reasons import Reason
from tokenloom.internal.routing.directory import Directory
from tokenloom.internal.rpc import failures
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.registry_pb2 import Worker


class AllowedModels:
    """The models that a key's listed names lead to just now. Construct under the mesh's lock."""

    def __init__(self, listed: Sequence[str], directory: Directory) -> None:
        self._listed = listed
        self._served = {name for route in directory.routes for name in route.names}
        self._listed_name: dict[str, str] = {}  # by a model's main name
        self._main_names: dict[str, set[str]] = {}  # by any of a model's names
        self._parents: dict[str, str] = {}  # by a model's main name
        for name in self._served.intersection(listed):
            with suppress(TokenloomError):  # an alias that two models share names neither
                for model in directory.replicas(name).values():
                    self._allow(model, name)

    def __contains__(self, name: str) -> bool:
        return name in self._main_names

    def lists(self, name: str) -> bool:
        return name in self._listed

    def resolve(self, name: str) -> str:
        """The listed name for `name`. Raises as if no other model existed.

        Only listed names are routed, so a request that waits or fails over cannot follow an alias
        to another model.
        """
        if name in self._listed and (name in self or name not in self._served):
            return name
        if name in self._listed_name:
            return self._listed_name[name]
        main_names = self._main_names.get(name, set()) if name else self._unnamed()
        if len(targets := {self._listed_name[main] for main in main_names}) == 1:
            return targets.pop()
        if not (name or targets) and len(self._listed) == 1:
            return self._listed[0]
        if targets:
            problem = f"{failures.quoted(name)} is ambiguous" if name else "is required"
            names = ", ".join(sorted(main_names))
            raise failures.invalid("model", f"{problem}; name one of: {names}")
        if not (self._served and (name or self._listed_name)):
            raise Reason.NO_WORKERS.error("no worker serves a model of this key")
        raise failures.unknown_model(name, self.names())

    def names(self) -> list[str]:
        return sorted(self._listed_name)

    def among(self, models: Iterable[Model]) -> list[Model]:
        return [self.shown(model) for model in models if model.names[0] in self._listed_name]

    def shown(self, model: Model) -> Model:
        """Hides an adapter's base if the key may not use that base."""
        if model.parent and model.parent not in self._listed_name:
            (model := deepcopy(model)).ClearField("parent")
        return model

    def workers(self, workers: Iterable[Worker]) -> list[Worker]:
        """Copies of the workers that serve an allowed model, with their other models left out."""
        shown = []
        for worker in workers:
            if models := self.among(worker.models):
                shown.append(copy := Worker())
                copy.CopyFrom(worker)
                del copy.models[:]
                copy.models.extend(models)
        return shown

    def _unnamed(self) -> set[str]:
        """The models that a request with no name may mean. A base stands for its adapters."""
        return {main for main, parent in self._parents.items() if parent not in self._listed_name}

    def _allow(self, model: Model, listed_name: str) -> None:
        main = model.names[0]
        self._parents[main] = model.parent
        if self._listed_name.get(main) != main:  # the main name reaches every replica
            self._listed_name[main] = listed_name
        for name in model.names:
            self._main_names.setdefault(name, set()).add(main)
