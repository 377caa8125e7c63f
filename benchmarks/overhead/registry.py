"""The CPU time of a registry that holds 1,000 simulated workers, while two gateways watch it.

Each worker has its own connection and a full list of recent prefixes, and reports when a real one
would. Its load has changed every time it looks, which is ten times a second.
"""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass

import grpc
import uvloop

from benchmarks.mesh import cpu_seconds, quiet_cluster, resident_bytes
from benchmarks.section import MIB, Setup, Table
from harness.free_worker import MODEL
from tokenloom.internal.rpc.transport import CHANNEL_OPTIONS, PACED_LEASE
from tokenloom.v1 import registry_pb2 as pb
from tokenloom.v1.registry_pb2_grpc import RegistryServiceStub
from tokenloom_worker.host.lease import PACED_SECONDS
from tokenloom_worker.host.runtime import TICK_SECONDS

WORKERS, GATEWAYS, PREFIXES = 1000, 2, 512
SETTLE_SECONDS, MEASURED_SECONDS = 3, 10


@dataclass
class Fleet:
    reports: int = 0

    async def simulate(self, registry: str, number: int) -> None:
        worker = pb.Worker(
            id=f"{number:012x}",
            address=f"127.0.0.1:{10_000 + number}",
            models=[MODEL],
            state=pb.WORKER_STATE_READY,
            load=pb.Load(recent_prefixes=[random.getrandbits(32) for _ in range(PREFIXES)]),
        )
        await asyncio.sleep(random.uniform(0, SETTLE_SECONDS / 2))
        async with grpc.aio.insecure_channel(registry, CHANNEL_OPTIONS) as channel:
            lease = RegistryServiceStub(channel).Lease()
            await lease.write(pb.LeaseRequest(worker=worker))
            paced = PACED_LEASE in tuple(await lease.initial_metadata())
            await lease.read()
            for worker.report_number in itertools.count(1):
                await asyncio.sleep(PACED_SECONDS if paced else TICK_SECONDS)
                worker.load.running = worker.report_number % 64
                await lease.write(pb.LeaseRequest(worker=worker))
                self.reports += 1


def measure(setup: Setup) -> Table:
    return uvloop.run(_measure(*setup.sized((WORKERS, MEASURED_SECONDS), smoke=(20, 1))))


async def _measure(count: int, seconds: float) -> Table:
    with quiet_cluster() as cluster:
        registry, fleet = cluster.registry(), Fleet()
        gateways = [cluster.gateway(healthy=False) for _ in range(GATEWAYS)]
        assert all(gateway.port for gateway in gateways)
        address, watched = registry.address, (registry, gateways[0])
        async with asyncio.TaskGroup() as tasks:
            workers = [tasks.create_task(fleet.simulate(address, n)) for n in range(count)]
            await asyncio.sleep(2 * SETTLE_SECONDS)
            fleet.reports, began, before = 0, time.perf_counter(), list(map(cpu_seconds, watched))
            await asyncio.sleep(seconds)
            seconds = time.perf_counter() - began
            shares = [(cpu_seconds(s) - b) / seconds for s, b in zip(watched, before, strict=True)]
            row = {
                "Workers": f"{count:,}",
                "Reports/s": f"{fleet.reports / seconds:,.0f}",
                "The registry's share of a core": f"{shares[0]:.0%}",
                "Its memory": f"{resident_bytes(registry) / MIB:.0f} MiB",
                "A gateway's share of a core": f"{shares[1]:.0%}",
            }
            assert len(await asyncio.to_thread(gateways[0].workers)) == count
            assert " left" not in registry.log
            for worker in workers:
                worker.cancel()
    return [row]
