"""tokenloom beside llama.cpp, on the same weights and prompts."""

from functools import cache
from pathlib import Path

from benchmarks.inputs.shapes import TITLES
from benchmarks.llama_cpp import MODEL, LlamaServer
from benchmarks.mesh import WORKER, gateway_for, quiet_cluster
from benchmarks.section import CORES, Setup, Table, figure, ratio
from benchmarks.speed.turns import Contender, speeds, workload_named
from harness.cluster import SMOLLM

# No workload goes back to an earlier prompt, so saving prompts and states would only cost it time.
PEER_FLAGS = ["--threads", CORES, "--ctx-size", 4096, "--cache-ram", 0, "--ctx-checkpoints", 0]
FLASH_ATTENTION = ("off", "on")


def four_bits(setup: Setup) -> Table:
    file = setup.gguf("1.7B", "q4_k_m")
    return compare(setup, file, file, {"single": 1, "batch": 1, "read": 1})


def sixteen_bits(setup: Setup) -> Table:
    runs = {"single": 2, "batch": 3, "long": 2, "read": 2}
    return compare(setup, SMOLLM, setup.gguf("135M", "f16"), runs)


def families(setup: Setup) -> Table:
    runs = {"single": 1, "batch": 1}
    return [
        {"Shape": title} | row
        for shape, title in TITLES.items()
        for row in compare(setup, setup.inputs / shape, setup.gguf(shape, "f16"), runs)
    ]


def compare(setup: Setup, model: Path | str, gguf: Path, runs: dict[str, int]) -> Table:
    """`runs` has the number for each workload, and starts with `single`."""
    with quiet_cluster() as cluster:
        worker = cluster.worker(model, "--name", MODEL, "--speculate", 0, command=WORKER)
        ours = Contender(gateway_for(cluster, [worker]).url, [MODEL])

        @cache
        def peer(slots: int, flash: str) -> Contender:
            server = LlamaServer(cluster, setup, gguf, *PEER_FLAGS, "-np", slots, "-fa", flash)
            return Contender(server.url, [MODEL])

        table, best_flash = [], {}
        for name, count in runs.items():
            workload = workload_named(name, setup)
            # A whole run is too long to try twice, and its contexts are as short as `single`'s.
            tried = FLASH_ATTENTION if workload.streams == 1 else [best_flash["single"]]
            rivals = {peer(workload.streams, flash): flash for flash in tried}
            result = speeds(workload, setup.sized(count, smoke=1), [ours], list(rivals))
            mine, [(best, theirs)] = result.pop(ours), result.items()
            best_flash[name] = rivals[best]
            row = {
                "Workload": f"`{name}`",
                "tokenloom": _shown(name, mine),
                "llama.cpp": _shown(name, theirs),
                "Ratio": ratio(mine / theirs),
                "llama.cpp's settings": f"`-np {workload.streams} -fa {rivals[best]}`",
            }
            table.append(row)
    return table


def _shown(workload: str, speed: float) -> str:
    return f"{figure(1 / speed)} s" if workload == "read" else f"{figure(speed)} tokens/s"
