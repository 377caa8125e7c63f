"""One set of like workers, and how a model with adapters becomes one or several such sets."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tokenloom_cli.config.stamps import Stamp, local_path, stamp_of
from tokenloom_service.process import ServiceError
from tokenloom_worker.checkpoint.lora.entries import AdapterEntry, format_adapters, parse_adapters
from tokenloom_worker.settings import WorkerSettings


@dataclass(frozen=True)
class Deployment:
    settings: WorkerSettings
    stamp: Stamp
    workers: int
    idle_seconds: float | None
    fault: str = ""  # why it cannot load, if that shows without loading it
    note: str = field(default="", compare=False)

    @property
    def name(self) -> str:
        return self.settings.names()[0]

    @property
    def models(self) -> list[list[str]]:
        """The names of the model, and of each adapter that shares its workers."""
        return [self.settings.names(), *self.settings.adapter_names().values()]

    def loads_like(self, other: "Deployment") -> bool:
        return (self.settings, self.stamp) == (other.settings, other.stamp)


class Splitter:
    """Remembers its verdicts, so that a reload neither asks the hub again nor fails without it."""

    def __init__(self) -> None:
        self._verdicts: dict[str, tuple[WorkerSettings, Stamp, dict[AdapterEntry, str]]] = {}

    def deployments(
        self, settings: WorkerSettings, workers: int, idle_seconds: float | None
    ) -> Iterator[Deployment]:
        """The base with the adapters that can be batched, and then each adapter that cannot."""

        def deployment(one: WorkerSettings, fault: str = "", note: str = "") -> Deployment:
            fault = fault or (_missing(one) if idle_seconds else "")
            return Deployment(one, stamp_of(one), workers, idle_seconds, fault, note)

        entries = sorted(parse_adapters(settings.adapters), key=str)
        try:
            unbatched = self._unbatched(entries, settings)
        except ServiceError as error:
            yield deployment(settings, str(error))
            return
        batched = format_adapters(entry for entry in entries if entry not in unbatched)
        yield deployment(replace(settings, adapters=batched))
        for entry, why in unbatched.items():
            note = f"the adapter {entry.label} is merged, in workers of its own: {why}"
            yield deployment(_merged(entry, settings), note=note)

    def _unbatched(
        self, entries: list[AdapterEntry], base: WorkerSettings
    ) -> dict[AdapterEntry, str]:
        if not entries:
            return {}
        from tokenloom_worker.loading.adapters.batching import why_not_batched

        name, stamp = base.names()[0], stamp_of(base)
        if self._verdicts.get(name, ())[:2] != (base, stamp):
            self._verdicts[name] = base, stamp, why_not_batched(entries, base)
        return self._verdicts[name][2]


def _merged(entry: AdapterEntry, base: WorkerSettings) -> WorkerSettings:
    return replace(
        base,
        model=entry.model,
        name=entry.name,
        revision=entry.revision,
        base_model=f"{base.model}@{base.revision}" if base.revision else base.model,
        adapters=None,
    )


def _missing(settings: WorkerSettings) -> str:
    """A model that loads on demand has no worker to find this out."""
    is_path = settings.upstream is None and settings.model.startswith((".", "/", "~"))
    return f"{settings.model} does not exist" if is_path and not local_path(settings.model) else ""
