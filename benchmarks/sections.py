"""The sections, most important first. Each is a function from a Setup to a table of the page.

The command runs each in a process of its own, which is this module.
"""

import json
import os
import pkgutil
import sys
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

from benchmarks.section import Setup


class Section(NamedTuple):
    function: str  # under `benchmarks`
    seconds: int  # roughly, on two cores


SECTIONS = {
    "q4": Section("speed.throughput:four_bits", 440),
    "f16": Section("speed.throughput:sixteen_bits", 205),
    "families": Section("speed.throughput:families", 230),
    "speculation": Section("speed.speculation:measure", 45),
    "pauses": Section("faults.pauses:measure", 240),
    "chaos": Section("faults.chaos:measure", 175),
    "store-chaos": Section("faults.store_chaos:measure", 135),
    "outside-chaos": Section("faults.outside:measure", 110),
    "adapters": Section("speed.adapters:measure", 145),
    "embeddings": Section("speed.embeddings:measure", 125),
    "images": Section("speed.images:measure", 62),
    "gateway": Section("overhead.gateway:measure", 55),
    "fairness": Section("overhead.fairness:measure", 205),
    "start": Section("memory.start:measure", 30),
    "accuracy": Section("speed.accuracy:measure", 65),
    "outside-cost": Section("overhead.outside:measure", 45),
    "stalls": Section("speed.stalls:measure", 45),
    "bounds": Section("speed.bounds:measure", 20),
    "store": Section("overhead.store:storing", 15),
    "batches": Section("overhead.store:batches", 22),
    "reconnect": Section("faults.reconnect:measure", 35),
    "registry": Section("overhead.registry:measure", 20),
    "routing": Section("overhead.affinity:measure", 40),
    "splitting": Section("memory.splitting:measure", 35),
    "copies": Section("faults.copies:measure", 50),
}


def main() -> None:
    from benchmarks.mesh import allow_many_connections

    name, llama_cpp, inputs, size, result = sys.argv[1:]
    allow_many_connections()
    warnings.simplefilter("ignore", DeprecationWarning)  # OpenAI's client, about /v1/completions
    status = 1
    try:
        measure = pkgutil.resolve_name(f"benchmarks.{SECTIONS[name].function}")
        Path(result).write_text(json.dumps(measure(Setup(Path(llama_cpp), Path(inputs), size))))
        status = 0
    except BaseException:
        traceback.print_exc()
    os._exit(status)  # without waiting for clients' threads, whose servers have gone


if __name__ == "__main__":
    main()
