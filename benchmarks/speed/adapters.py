"""Sixteen streams on sixteen of 100 adapters, beside a worker that has none."""

from pathlib import Path

from benchmarks.mesh import REAL_WORKER, gateway_for, quiet_cluster, resident_bytes
from benchmarks.section import MIB, Setup, Table, figure
from benchmarks.speed.turns import Contender, speeds, workload_named

ADAPTERS = 100
TARGETS = {
    "qv": ["q_proj", "v_proj"],
    "all": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}
TITLES = {"qv": "`q_proj` and `v_proj`, peft's default", "all": "All linear layers"}
CASES = [(targets, dtype) for targets in TARGETS for dtype in ("float32", "bfloat16")]


def folder_of(setup: Setup, targets: str, dtype: str) -> Path:
    return setup.inputs / f"adapters-{targets}-{dtype}"


def measure(setup: Setup) -> Table:
    batch, cases = workload_named("batch", setup), setup.sized(CASES, smoke=CASES[-1:])
    with quiet_cluster() as cluster:
        plain, workers, names = cluster.worker("--name", "plain", command=REAL_WORKER), [], []
        for case in cases:
            folder = folder_of(setup, *case)
            paths = {f"{folder.name}-{n}": folder / str(n) for n in range(ADAPTERS)}
            listed = ",".join(f"{name}={path}" for name, path in paths.items())
            flags = ["--name", folder.name, "--adapters", listed]
            workers.append(cluster.worker(*flags, command=REAL_WORKER))
            names.append(list(paths)[: batch.streams])
        url = gateway_for(cluster, [plain, *workers]).url
        contenders = [Contender(url, models) for models in (["plain"] * batch.streams, *names)]
        base, *mixed = speeds(batch, setup.sized(2, smoke=1), contenders).values()
        # All have had the same requests, so their KV caches have grown alike.
        added = [resident_bytes(worker) - resident_bytes(plain) for worker in workers]
    table = []
    for (targets, dtype), speed, added_bytes in zip(cases, mixed, added, strict=True):
        file = folder_of(setup, targets, dtype) / "0" / "adapter_model.safetensors"
        row = {
            "Targets": TITLES[targets],
            "Precision": dtype,
            "Tokens/s": figure(speed),
            "Share of the base's": f"**{speed / base:.0%}**",
            "Memory added": f"{added_bytes / MIB:.0f} MiB",
            "The sixteen files": f"{batch.streams * file.stat().st_size / MIB:.0f} MiB",
        }
        table.append(row)
    return table
