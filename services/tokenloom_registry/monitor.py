"""The registry's metrics."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable

from prometheus_client import Gauge

from tokenloom.internal.rpc.enums import state_name
from tokenloom.v1.registry_pb2 import Worker
from tokenloom_registry.settings import RegistrySettings
from tokenloom_service.telemetry.metrics import Metrics

_PUBLISH_SECONDS = 0.5


class RegistryMonitor:
    def __init__(self, settings: RegistrySettings, workers: Callable[[], Iterable[Worker]]) -> None:
        metrics = Metrics()
        self._gauge = Gauge(
            "tokenloom_workers",
            "Workers that hold a lease.",
            ["model", "state"],
            registry=metrics.own,
            multiprocess_mode="livesum",
        )
        self._workers = workers
        self._counts: Counter[tuple[str, str]] = Counter()
        metrics.listen(settings.host, settings.metrics_port)

    def keep_publishing(self) -> None:
        counts = Counter(
            (model.names[0], state_name(worker))
            for worker in self._workers()
            for model in worker.models
        )
        for labels in counts.keys() | self._counts.keys():  # what has gone reads 0
            self._gauge.labels(*labels).set(counts[labels])
        self._counts = counts
        asyncio.get_running_loop().call_later(_PUBLISH_SECONDS, self.keep_publishing)
