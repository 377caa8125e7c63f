"""Runs a module, and on SIGUSR1 prints what a leak would pile up in it.

python -m tests.support.census MODULE [ARGUMENT...]
"""

import asyncio
import gc
import json
import runpy
import signal
import sys

import psutil

PER_REQUEST = {"Call", "Inbox", "Generation", "Sequence", "Session", "_Live"}


def report(*_):
    for _ in range(2):  # finalizers that the first pass runs let go of more
        gc.collect()
    kinds = [type(item) for item in gc.get_objects()]
    census = {
        "tasks": len(asyncio.all_tasks()),
        "objects": sum(k.__name__ in PER_REQUEST and "tokenloom" in k.__module__ for k in kinds),
        "rss_mib": psutil.Process().memory_info().rss / 2**20,
    }
    print("census", json.dumps(census), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, report)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
