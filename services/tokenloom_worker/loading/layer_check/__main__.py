"""The comparison's process: takes a model's path, a dtype and threads, and prints the outcome."""

import gc
import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from tokenloom_worker.loading.layer_check.outcome import Outcome, Verdict


def main(folder: str, dtype: str, threads: str) -> None:
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    with suppress(OSError):  # if memory does run out, Linux is to end this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.disable()  # importing torch takes seconds, and the collector would add another
    from tokenloom_worker.checkpoint.faults import one_line
    from tokenloom_worker.loading.layer_check.compare import compare

    gc.freeze()
    gc.enable()
    try:
        outcome = compare(Path(folder), dtype, int(threads))
    except Exception as error:  # transformers raises every kind, and none shows a mismatch
        traceback.print_exc()
        outcome = Outcome(Verdict.UNKNOWN, f"it failed: {one_line(error)}")
    print(f"\n{outcome.to_json()}", flush=True)  # as the last line, whatever libraries printed
    os._exit(0)  # an orderly exit takes a second


def _end_with_the_worker() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
