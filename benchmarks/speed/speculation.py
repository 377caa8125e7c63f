"""What speculation gains where an answer copies its prompt, and costs with little to guess."""

from dataclasses import replace

from benchmarks.mesh import REAL_WORKER, gateway_for, quiet_cluster
from benchmarks.section import Setup, Table, figure, ratio
from benchmarks.speed.turns import Contender, speeds, workload_named

CASES = {
    "`edit`, greedy": ("edit", {}),
    "`single`, at temperature 1": ("single", {"temperature": 1, "seed": 1}),
}


def measure(setup: Setup) -> Table:
    table = []
    with quiet_cluster() as cluster:
        flags = {"on": [], "off": ["--speculate", 0]}
        workers = [cluster.worker("--name", n, *f, command=REAL_WORKER) for n, f in flags.items()]
        url = gateway_for(cluster, workers).url
        for title, (name, fields) in CASES.items():
            workload = replace(workload_named(name, setup), requests=setup.sized(5, smoke=1))
            on, off = speeds(workload, 1, [Contender(url, [n], fields) for n in flags]).values()
            row = {
                "Workload": title,
                "By default": f"{figure(on)} tokens/s",
                "With `--speculate 0`": f"{figure(off)} tokens/s",
                "Ratio": ratio(on / off),
            }
            table.append(row)
    return table
