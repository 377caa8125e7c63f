"""The check's process: takes a trial as JSON, and prints the outcome."""

import sys

from tokenloom_worker.loading.layer_check import process


def main(text: str) -> None:
    with process.starting():
        from tokenloom_worker.loading.gpu_check.compare import compare
        from tokenloom_worker.loading.gpu_check.trial import Trial
    process.answer(lambda: compare(Trial.from_json(text), process.begin))


if __name__ == "__main__":
    main(*sys.argv[1:])
