"""What the mesh costs in front of an outside engine: a real llama-server, with and without it."""

from dataclasses import replace

from benchmarks.llama_cpp import MODEL, LlamaServer
from benchmarks.mesh import cpu_seconds, gateway_for, quiet_cluster
from benchmarks.section import Setup, Table, figure, ratio
from benchmarks.speed.turns import Contender, speeds, workload_named

SLOTS = 4


def measure(setup: Setup) -> Table:
    # Without its caches, or each way would find the other's prompts there.
    flags = ["--threads", 1, "--parallel", SLOTS, "--no-cache-prompt", "--cache-ram", 0]
    single, table = workload_named("single", setup), []
    with quiet_cluster() as cluster:
        engine = LlamaServer(cluster, setup, setup.gguf("135M", "q8_0"), *flags, "-c", 512 * SLOTS)
        worker = engine.start_worker()
        gateway = gateway_for(cluster, [worker])
        ways = [Contender(url, [MODEL]) for url in (gateway.url, engine.url)]
        for streams, runs in setup.sized({1: 6, SLOTS: 4}, smoke={1: 1, SLOTS: 1}).items():
            workload = replace(single, streams=streams, requests=streams, answer_tokens=32)
            cpu_before = cpu_seconds(gateway) + cpu_seconds(worker)
            through, direct = speeds(workload, runs, ways).values()
            cpu = cpu_seconds(gateway) + cpu_seconds(worker) - cpu_before
            tokens = runs * streams * workload.answer_tokens
            row = {
                "Streams": str(streams),
                "Through the mesh": f"{figure(through)} tokens/s",
                "Direct": f"{figure(direct)} tokens/s",
                "Ratio": ratio(through / direct),
                "The mesh's CPU time for a token": f"{1000 * cpu / tokens:.1f} ms",
            }
            table.append(row)
    return table
