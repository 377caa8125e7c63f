"""`tokenloom chat`."""

import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Unpack

from tokenloom import Client, Generation, Options, TokenloomError
from tokenloom._process import ServiceError
from tokenloom._settings import LOCAL_MESH
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.serve import await_listing, start_workers
from tokenloom_cli.service import configure_logging
from tokenloom_cli.supervisor import Supervisor
from tokenloom_worker.settings import DEFAULT_MODEL

Turn = dict[str, str]

# A model's output must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextmanager
def connect_or_start(
    model: str | None, settings: ConnectionSettings, worker_values: Mapping[str, Any]
) -> Iterator[Client]:
    with settings.connect() as client:
        if _serves(client, model, insist=settings.registry != LOCAL_MESH):
            _refuse_loading_options(worker_values)
            yield client
            return
    configure_logging("chat")
    print(f"No running mesh serves {model or 'a model'}: starting one.", file=sys.stderr)
    supervisor, done = Supervisor(), threading.Event()
    tending = threading.Thread(target=supervisor.tend_until, args=(done.is_set,))
    try:
        registry, workers = start_workers(supervisor, [model or DEFAULT_MODEL], 1, worker_values)
        supervisor.tend_until(lambda: workers[0].ports)
        await_listing(supervisor, registry, workers)
        tending.start()
        with Client(registry) as client:
            yield client
    finally:
        done.set()
        if tending.is_alive():
            tending.join()
        supervisor.stop()


def converse(client: Client, system: str | None, **options: Unpack[Options]) -> None:
    """Answers each line of input. In a terminal, Ctrl-C stops the answer and Ctrl-D leaves."""
    interactive = sys.stdin.isatty()
    history = [{"role": "system", "content": system}] if system else []
    for line in _lines(interactive):
        question, answer = {"role": "user", "content": line}, ""
        try:
            with _ask(client, history, question, options) as generation:
                for delta in generation:
                    answer += delta.text
                    print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
        except (KeyboardInterrupt, TokenloomError) as error:
            if not interactive:
                raise
            if isinstance(error, TokenloomError):
                print(f"\nerror: {error}", file=sys.stderr)
                continue
        print(flush=True)
        history += [question, {"role": "assistant", "content": answer}]


def _ask(client: Client, history: list[Turn], question: Turn, options: Options) -> Generation:
    """Forgets the oldest exchanges in `history` for as long as the context is too short."""
    while True:
        try:
            return client.chat([*history, question], **options)
        except TokenloomError as error:
            oldest = len(history) % 2  # after the system message, if there is one
            if error.reason != "context_length_exceeded" or not history[oldest:]:
                raise
            client.chat([*history[:oldest], question], **options).cancel()  # would it ever fit?
            del history[oldest : oldest + 2]
            print("(the context is full: forgetting the oldest exchange)", file=sys.stderr)


def _serves(client: Client, model: str | None, insist: bool) -> bool:
    try:
        client.describe(model)
    except TokenloomError as error:
        if insist or error.reason not in ("no_registry", "no_workers", "model_not_found"):
            raise
        return False
    return True


def _refuse_loading_options(worker_values: Mapping[str, Any]) -> None:
    for name in ("revision", "base_model", "dtype", "chat_template"):
        given = worker_values[name] not in (None, "auto")
        if given and f"TOKENLOOM_{name.upper()}" not in os.environ:  # which the mesh may share
            option = f"--{name.replace('_', '-')}"
            raise ServiceError(f"a running mesh serves this model: give {option} to its workers")


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        print("Ctrl-C stops an answer, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            if line := input("\n> " if interactive else "").strip():
                yield line
    if interactive:
        print()
