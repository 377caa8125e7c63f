"""The command. It imports no package, so that it can say which are missing."""

import argparse
import signal
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks import gpu
from benchmarks.gpu.runner import DEADLINES, own_deadlines, run_parts

# What a worker needs beyond a usual image of PyTorch and transformers: modules, and their packages.
NEEDED = {
    "gguf": "gguf",
    "grpc": "grpcio",
    "grpc_health": "grpcio-health-checking",
    "grpc_reflection": "grpcio-reflection",
    "llguidance": "llguidance",
    "numba": "numba",
    "psutil": "psutil",
    "pydantic_core": "pydantic-core",
    "uvloop": "uvloop",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=gpu.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", metavar="FOLDER", nargs="?", type=Path)
    folder = parser.parse_args().folder
    if missing := [package for module, package in NEEDED.items() if not find_spec(module)]:
        print(f"warning: parts will fail for want of {', '.join(missing)}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no worker is left behind
    with tempfile.TemporaryDirectory() as scratch:
        folders = [scratch, str(folder.resolve()) if folder else f"{scratch}/model"]
        part = [sys.executable, "-m", "benchmarks.gpu.parts"]
        failed = run_parts({name: [*part, name, *folders] for name in DEADLINES}, own_deadlines())
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    print("all parts passed")


if __name__ == "__main__":
    main()
