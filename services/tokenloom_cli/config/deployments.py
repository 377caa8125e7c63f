"""One set of like workers, and how a model with adapters becomes one or several such sets."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tokenloom_cli.config.stamps import Stamp, local_path, stamp_of
from tokenloom_service.process import ServiceError
from tokenloom_worker.checkpoint.lora.entries import AdapterEntry, format_adapters, parse_adapters
from tokenloom_worker.settings import WorkerSettings

_Reasons = dict[AdapterEntry, str]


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
        self._verdicts: dict[str, tuple[WorkerSettings, Stamp, _Reasons]] = {}

    def deployments(
        self, settings: WorkerSettings, workers: int, idle_seconds: float | None
    ) -> Iterator[Deployment]:
        """The base with the adapters that can be batched, and then each other adapter."""

        def deployment(one: WorkerSettings, fault: str = "", note: str = "") -> Deployment:
            fault = fault or (_missing(one) if idle_seconds else "")
            return Deployment(one, stamp_of(one), workers, idle_seconds, fault, note)

        entries = sorted(parse_adapters(settings.adapters), key=str)
        try:
            unbatched, broken = self._classify(entries, settings)
        except ServiceError as error:
            yield deployment(settings, str(error))
            return
        batched = format_adapters(e for e in entries if e not in unbatched and e not in broken)
        yield deployment(replace(settings, adapters=batched))
        for entry, why in unbatched.items():
            note = f"the adapter {entry.label} is merged, in workers of its own: {why}"
            yield deployment(_merged(entry, settings), note=note)
        for entry, fault in broken.items():
            yield deployment(_merged(entry, settings), fault)

    def _classify(
        self, entries: list[AdapterEntry], base: WorkerSettings
    ) -> tuple[_Reasons, _Reasons]:
        """The adapters to merge, and the unreadable adapters. Raises a fault of the base."""
        if not entries:
            return {}, {}
        from tokenloom_worker.loading.adapters.batching import why_not_batched

        name, stamp, broken = base.names()[0], stamp_of(base), _Reasons()
        if self._verdicts.get(name, ())[:2] == (base, stamp):
            return self._verdicts[name][2], broken
        while True:
            sound = [entry for entry in entries if entry not in broken]
            try:
                unbatched = why_not_batched(sound, base)
                break
            except ServiceError as error:
                named = [e for e in sound if str(error).startswith(f"the adapter {e.label}: ")]
                if not named:
                    raise
                broken[named[0]] = str(error)
        if not broken:  # the hub may have been away
            self._verdicts[name] = base, stamp, unbatched
        return unbatched, broken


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
