"""Workers as JSON, for /mesh/workers and `tokenloom status`."""

from collections.abc import Iterable
from typing import Any

from tokenloom.internal.rpc.enums import state_name
from tokenloom.v1.registry_pb2 import Worker

_LOAD_FIELDS = (
    "running",
    "waiting",
    "paused",
    "max_running",
    "cache_tokens",
    "cache_tokens_used",
    "generated_tokens",
)


def summarize(workers: Iterable[Worker]) -> dict[str, list[dict[str, Any]]]:
    return {"workers": [_entry(w) for w in sorted(workers, key=lambda worker: worker.address)]}


def _entry(worker: Worker) -> dict[str, Any]:
    entry = {
        "id": worker.id,
        "address": worker.address,
        "models": [name for model in worker.models for name in model.names],
        "state": state_name(worker),
        **{name: getattr(worker.load, name) for name in _LOAD_FIELDS},
        "version": worker.version,
    }
    if worker.HasField("loading"):
        entry["models"] = entry["models"] or [worker.loading.model]
        entry["progress"] = worker.loading.progress
    return entry
