"""The commands that use or manage a running mesh."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tokenloom import ChatOptions
from tokenloom_cli.batch.settings import BatchSettings
from tokenloom_cli.bench.settings import LOCAL_GATEWAY, BenchSettings
from tokenloom_cli.commands.errors import reporting_errors
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.options import build, flag, given_as_flags, model_argument, with_options
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import Scope, option_names
from tokenloom_worker.settings import WorkerSettings


def reload(
    config: Annotated[
        Path | None,
        flag("config", help="Of several, reload the `serve` that has this file.", metavar="FILE"),
    ] = None,
    pid: Annotated[
        int | None,
        flag("pid", help="Of several, reload the `serve` with this process id.", metavar="PID"),
    ] = None,
) -> None:
    """Make `serve` apply changes to its config file and its models' files."""
    from tokenloom_cli.fleet.control import reload

    with reporting_errors():
        reload(config and config.expanduser(), pid)


@with_options(ConnectionSettings)
def status(
    json: Annotated[
        bool, flag("json", help="Print JSON: that of /mesh/workers, with each `pid`.")
    ] = False,
    **values: Any,
) -> None:
    """Show the workers of a running mesh.

    PID is shown for your own workers on this machine.
    """
    from tokenloom_cli.status import show_status

    with reporting_errors():
        show_status(build(ConnectionSettings, values), as_json=json)


@with_options(ConnectionSettings)
def drain(
    worker: Annotated[
        str,
        typer.Argument(
            metavar="WORKER", help="A worker's id or HOST:PORT, as status shows, or a model's name."
        ),
    ],
    wait: Annotated[
        bool, flag("wait", help="Also wait until `serve` has replaced the worker.")
    ] = False,
    **values: Any,
) -> None:
    """Stop a worker, or all of a model's, without breaking a stream.

    The worker hands its generations to a replica, or finishes them, and then exits.
    """
    from tokenloom_cli.drain import drain

    with reporting_errors():
        drain(worker, build(ConnectionSettings, values), wait)


@with_options(WorkerSettings, only=Scope.MODEL)
@with_options(ConnectionSettings)
def chat(
    model: Annotated[
        str | None, model_argument("A served name, a hub id, a folder or a GGUF file.")
    ] = None,
    system: Annotated[str | None, flag("system", help="A system message.", metavar="TEXT")] = None,
    temperature: Annotated[
        float | None, flag("temperature", help="0 is greedy.", metavar="T")
    ] = None,
    repetition_penalty: Annotated[
        float | None, flag("repetition_penalty", help="1 is neutral.", metavar="X")
    ] = None,
    max_tokens: Annotated[
        int | None, flag("max_tokens", help="The longest answer.", metavar="N")
    ] = None,
    style: Annotated[
        Literal["markdown", "plain", "programmatic"] | None,
        flag(
            "style",
            help="How answers are shown. Default: markdown in a terminal, plain in a pipe.",
            metavar="markdown|plain|programmatic",
        ),
    ] = None,
    no_history: Annotated[bool, flag("no_history", help="Answer each message by itself.")] = False,
    **values: Any,
) -> None:
    """Chat with a model in the terminal.

    Uses a running mesh if one serves MODEL, and otherwise starts a worker.
    """
    from tokenloom_cli.chat.conversation import Conversation
    from tokenloom_cli.chat.mesh import connect_or_start

    settings = build(ConnectionSettings, values)
    worker_values = _model_values(values)
    options = ChatOptions(
        model=model,
        temperature=temperature,
        repetition_penalty=repetition_penalty,
        max_tokens=max_tokens,
    )
    style = style or ("markdown" if sys.stdout.isatty() else "plain")
    turns = [{"role": "system", "content": system}] if system else []
    with reporting_errors(), connect_or_start(model, settings, worker_values) as client:
        Conversation(client, options, style, remembers=not no_history, turns=turns).run()


@with_options(WorkerSettings, only=Scope.MODEL)
@with_options(ConnectionSettings)
def doctor(
    model: Annotated[str | None, model_argument("A hub id, a folder or a GGUF file.")] = None,
    json: Annotated[bool, flag("json", help="Print the report as JSON.")] = False,
    **values: Any,
) -> None:
    """Find out why a model or a mesh does not serve correctly.

    With MODEL, checks that model's files and answers. Without MODEL, checks a running mesh.
    """
    from tokenloom_cli.doctor import diagnose

    worker_values = _model_values(values)
    with reporting_errors():
        if not model and (given := given_as_flags(WorkerSettings, worker_values)):
            raise ServiceError(f"--{min(given).replace('_', '-')} needs a MODEL to apply to")
        worker = build(WorkerSettings, worker_values, model=model) if model else None
        healthy = diagnose(worker, build(ConnectionSettings, values), as_json=json)
    raise typer.Exit(0 if healthy else 1)


@with_options(BenchSettings)
def bench(
    urls: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="URL", help=f"Servers, each compared with the last. Default: {LOCAL_GATEWAY}"
        ),
    ] = None,
    json: Annotated[bool, flag("json", help="Print the results as JSON.")] = False,
    **values: Any,
) -> None:
    """Measure the speed of OpenAI-compatible servers."""
    from tokenloom_cli.bench.command import bench

    with reporting_errors():
        bench(urls or [LOCAL_GATEWAY], build(BenchSettings, values), as_json=json)


@with_options(BatchSettings)
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="A request on each line.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Gets each line's result.")],
    url: Annotated[str, typer.Argument(metavar="URL", help="The gateway.")] = LOCAL_GATEWAY,
    **values: Any,
) -> None:
    """Run a file of requests, behind interactive work.

    If it is interrupted, the same command goes on where it stopped.
    """
    from tokenloom_cli.batch.command import run_batch

    with reporting_errors():
        all_succeeded = run_batch(source, target, url, build(BatchSettings, values))
    raise typer.Exit(0 if all_succeeded else 1)


def _model_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in option_names(WorkerSettings, Scope.MODEL)}
