"""What copying long contexts to a standby costs, at its worst: when no core is spare."""

from dataclasses import replace

from benchmarks.mesh import REAL_WORKER, gateway_for, quiet_cluster
from benchmarks.section import CORES, Setup, Table, figure, ratio
from benchmarks.speed.turns import Contender, speeds, workload_named


def measure(setup: Setup) -> Table:
    flags = {"on": [], "off": ["--kv-copy-share", 0]}
    prompts = replace(workload_named("read", setup), name="prompts", streams=2, requests=2)
    workloads = {"`batch`": workload_named("batch", setup), "Two of `read` at once": prompts}
    table = []
    with quiet_cluster() as cluster:
        common = ["--speculate", 0, "--threads", max(1, CORES // 2)]
        workers = [
            cluster.worker("--name", name, *own, *common, command=REAL_WORKER)
            for name, own in 2 * list(flags.items())
        ]
        url = gateway_for(cluster, workers).url
        for title, workload in workloads.items():
            contenders = [Contender(url, [name]) for name in flags]
            on, off = speeds(workload, setup.sized(2, smoke=1), contenders).values()
            tokens = workload.requests * workload.answer_tokens
            row = {
                "Workload": title,
                "By default": f"{figure(tokens / on)} s",
                "With `--kv-copy-share 0`": f"{figure(tokens / off)} s",
                "Ratio of speeds": ratio(on / off),
            }
            table.append(row)
    return table
