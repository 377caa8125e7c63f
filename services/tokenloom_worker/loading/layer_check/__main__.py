"""The comparison's process: takes a model's path, a dtype and threads, and prints the outcome."""

import sys
from pathlib import Path

from tokenloom_worker.loading.layer_check import process


def main(folder: str, dtype: str, threads: str) -> None:
    with process.starting():
        from tokenloom_worker.loading.layer_check.compare import compare
    process.answer(lambda: compare(Path(folder), dtype, int(threads)))


if __name__ == "__main__":
    main(*sys.argv[1:])
