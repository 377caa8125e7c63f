"""A rank other than 0. It builds its part of the model, and then does what rank 0 sends."""

import gc
import os
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from tokenloom_service.findings import SETUP, Fault, Finding
from tokenloom_worker import resources
from tokenloom_worker.ranks.followers import CAUSE_SECONDS


def main(index: int, count: int, pipe_fd: int, rendezvous_fd: int) -> None:
    threading.Thread(target=_end_with_rank_0, daemon=True).start()
    # Imported after that thread starts, because importing torch takes seconds.
    from tokenloom_worker.ranks.group import ExchangeError, Ranks

    pipe = Connection(pipe_fd)
    try:
        part, device = pipe.recv()(ranks := Ranks(index, count))
        gc.collect()
        gc.freeze()  # a full collection here would hold every rank up
        resources.return_freed_memory()
        pipe.send(None)
        pipe.recv()
        ranks.connect(rendezvous_fd, device)
        while True:
            work, arguments, options = pipe.recv()
            work(part, *arguments, **options)
    except Fault as fault:
        last = fault.finding
    except Exception as error:
        if isinstance(error, ExchangeError):
            time.sleep(CAUSE_SECONDS)  # so that rank 0 hears the true cause first
        last = Finding("ranks", f"{type(error).__name__}: {error}", "", SETUP)
    with suppress(OSError):
        pipe.send(last)
    os._exit(1)  # an orderly exit would wait for the other ranks


def _end_with_rank_0() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
