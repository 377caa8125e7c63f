"""Tells when Numba is compiling, which holds a first start's progress still for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numba.core import event


class _Passes(event.Listener):  # type: ignore[misc]
    """No pass runs for a kernel that is found on disk."""

    running = 0

    def on_start(self, _: event.Event) -> None:
        self.running += 1

    def on_end(self, _: event.Event) -> None:
        self.running -= 1


@contextmanager
def noting_compilation() -> Iterator[Callable[[], str]]:
    """Gives what to add to a line of progress at that moment."""
    with event.install_listener("numba:run_pass", passes := _Passes()):
        yield lambda: " (compiling kernels, as only a first start does)" if passes.running else ""
