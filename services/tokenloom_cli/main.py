"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tokenloom import ChatOptions, TokenloomError, __version__
from tokenloom_cli.batch.settings import BatchSettings
from tokenloom_cli.bench.settings import LOCAL_GATEWAY, BenchSettings
from tokenloom_cli.compat import fastchat, tgi, vllm
from tokenloom_cli.config.settings import Joining, Scaling
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.options import build, flag, given_as_flags, with_options
from tokenloom_cli.processes.service import require_torch, run_service
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_registry.settings import RegistrySettings
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import Scope, option_names
from tokenloom_store.settings import StoreSettings
from tokenloom_worker.settings import DEFAULT_MODEL, WorkerSettings

app = typer.Typer(
    help="Serve language models over HTTP and gRPC. Start with: tokenloom serve",
    epilog="Each option can be set as a variable: --max-model-len is TOKENLOOM_MAX_MODEL_LEN.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, secrets among them
)


def _model_argument(help: str) -> Any:
    return typer.Argument(help=help, envvar="TOKENLOOM_MODEL", show_envvar=False)


def _model_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in option_names(WorkerSettings, Scope.MODEL)}


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tokenloom {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


@app.command()
@with_options(
    Scaling, GatewaySettings, Joining, WorkerSettings, StoreSettings, without=Scope.SET_BY_SERVE
)
def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(help=f"Hub ids, folders or GGUF files. Default: {DEFAULT_MODEL}"),
    ] = None,
    config: Annotated[
        Path | None,
        flag(
            "config", help="Options and models, as YAML. SIGHUP applies it again.", metavar="FILE"
        ),
    ] = None,
    lora_adapters: Annotated[str, flag("lora_adapters", hidden=True)] = "",
    **values: Any,
) -> None:
    """Run a registry, workers, a store and a gateway, and restart any that crashes."""
    from tokenloom_cli.config.plan import Invocation
    from tokenloom_cli.serve import serve

    sources = {name: context.get_parameter_source(name) for name in values}
    given = {name for name, source in sources.items() if source and "DEFAULT" not in source.name}
    if lora_adapters:
        values["adapters"] = ",".join(filter(None, (values["adapters"], lora_adapters)))
        given.add("adapters")
    with _reporting_errors():
        serve(Invocation(models or [], values, given, config and config.expanduser().absolute()))


@app.command()
def reload(
    config: Annotated[
        Path | None,
        flag("config", help="If several are running: the one with this file.", metavar="FILE"),
    ] = None,
    pid: Annotated[int | None, flag("pid", help="Or the one with this process id.")] = None,
) -> None:
    """Make a running `serve` apply its config file again, and load model files that changed."""
    from tokenloom_cli.fleet.control import reload

    with _reporting_errors():
        reload(config and config.expanduser(), pid)


@app.command()
@with_options(RegistrySettings)
def registry(**values: Any) -> None:
    """Run a registry, which tracks workers."""
    from tokenloom_registry.server import serve

    settings = build(RegistrySettings, values)
    run_service("registry", partial(serve, settings), settings)


@app.command()
@with_options(WorkerSettings)
def worker(
    model: Annotated[
        str, _model_argument("A hub id, a folder, a GGUF file, or an upstream's name.")
    ],
    **values: Any,
) -> None:
    """Run a worker, which serves one model."""
    with _reporting_errors():
        settings = build(WorkerSettings, values, model=model)
        if settings.upstream is None:
            require_torch()
            from tokenloom_worker.server import serve
        else:
            from tokenloom_worker.runtimes.upstream.server import serve
    run_service("worker", partial(serve, settings), settings)


@app.command()
@with_options(StoreSettings)
def store(**values: Any) -> None:
    """Run a store, which keeps responses, files and batches."""
    from tokenloom_store.server import serve

    with _reporting_errors():
        settings = build(StoreSettings, values)
    run_service("store", partial(serve, settings), settings)


@app.command()
@with_options(GatewaySettings)
def gateway(**values: Any) -> None:
    """Run a gateway, which offers the mesh over HTTP and gRPC."""
    from tokenloom_cli.gateway import run_gateway

    run_gateway(build(GatewaySettings, values))


@app.command()
@with_options(ConnectionSettings)
def status(
    json: Annotated[bool, flag("json", help="Print JSON, as /mesh/workers does.")] = False,
    **values: Any,
) -> None:
    """Show the workers of a running mesh."""
    from tokenloom_cli.status import show_status

    with _reporting_errors():
        show_status(build(ConnectionSettings, values), as_json=json)


@app.command()
@with_options(ConnectionSettings)
def drain(
    worker: Annotated[
        str, typer.Argument(help="A worker's id or HOST:PORT, as status shows, or a model's name.")
    ],
    wait: Annotated[bool, flag("wait", help="Also wait until `serve` has replaced it.")] = False,
    **values: Any,
) -> None:
    """Make a worker, or all of a model's, hand generations over or finish them, and exit."""
    from tokenloom_cli.drain import drain

    with _reporting_errors():
        drain(worker, build(ConnectionSettings, values), wait)


@app.command()
@with_options(WorkerSettings, only=Scope.MODEL)
@with_options(ConnectionSettings)
def chat(
    model: Annotated[
        str | None, _model_argument("A served name, a hub id, a folder or a GGUF file.")
    ] = None,
    system: Annotated[str | None, flag("system", help="A system message.")] = None,
    temperature: Annotated[float | None, flag("temperature", help="0 is greedy.")] = None,
    repetition_penalty: Annotated[
        float | None, flag("repetition_penalty", help="1 is neutral.")
    ] = None,
    max_tokens: Annotated[int | None, flag("max_tokens", help="The longest answer.")] = None,
    style: Annotated[
        Literal["markdown", "plain", "programmatic"] | None,
        flag("style", help="Default: markdown in a terminal, plain in a pipe."),
    ] = None,
    no_history: Annotated[bool, flag("no_history", help="Answer each message by itself.")] = False,
    **values: Any,
) -> None:
    """Chat with a model on a running mesh, or on one started for the purpose."""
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
    with _reporting_errors(), connect_or_start(model, settings, worker_values) as client:
        Conversation(client, options, style, remembers=not no_history, turns=turns).run()


@app.command()
@with_options(WorkerSettings, only=Scope.MODEL)
@with_options(ConnectionSettings)
def doctor(
    model: Annotated[str | None, _model_argument("A hub id, a folder or a GGUF file.")] = None,
    json: Annotated[bool, flag("json", help="Print the report as JSON.")] = False,
    **values: Any,
) -> None:
    """Find out why a model, or without one a running mesh, does not serve correctly."""
    from tokenloom_cli.doctor import diagnose

    worker_values = _model_values(values)
    with _reporting_errors():
        if not model and (given := given_as_flags(WorkerSettings, worker_values)):
            raise ServiceError(f"--{min(given).replace('_', '-')} needs a MODEL to apply to")
        worker = build(WorkerSettings, worker_values, model=model) if model else None
        healthy = diagnose(worker, build(ConnectionSettings, values), as_json=json)
    raise typer.Exit(0 if healthy else 1)


@app.command()
@with_options(BenchSettings)
def bench(
    urls: Annotated[
        list[str] | None,
        typer.Argument(help=f"Several are compared with the last. Default: {LOCAL_GATEWAY}"),
    ] = None,
    json: Annotated[bool, flag("json", help="Print the results as JSON.")] = False,
    **values: Any,
) -> None:
    """Measure the speed of OpenAI-compatible servers."""
    from tokenloom_cli.bench.command import bench

    with _reporting_errors():
        bench(urls or [LOCAL_GATEWAY], build(BenchSettings, values), as_json=json)


@app.command()
@with_options(BatchSettings)
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="A request on each line.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Gets each line's result.")],
    url: Annotated[str, typer.Argument(help="The gateway.")] = LOCAL_GATEWAY,
    **values: Any,
) -> None:
    """Run a file of requests behind interactive work. Run again, it picks up where it stopped."""
    from tokenloom_cli.batch.command import run_batch

    with _reporting_errors():
        all_succeeded = run_batch(source, target, url, build(BatchSettings, values))
    raise typer.Exit(0 if all_succeeded else 1)


def run() -> None:
    """The `tokenloom` program. Command lines of TGI, vLLM and FastChat become our own first."""
    command, arguments = "".join(sys.argv[1:2]), sys.argv[2:]
    try:
        if command == "serve":
            options = typer.main.get_command(app).commands["serve"].params  # type: ignore[attr-defined]
            valued = {
                flag
                for o in options
                if not getattr(o, "is_flag", 0)
                for flag in o.opts
                if flag[0] == "-"
            }
            first = vllm.translate(arguments, valued)
            translation = tgi.translate(first.arguments[1:], os.environ, valued)
            translation.notes += first.notes
            translation.environment |= first.environment
        elif command in fastchat.PROGRAMS or command in fastchat.INSTEAD:
            translation = fastchat.translate(command, arguments)
        else:
            app(prog_name="tokenloom")
            return
    except ServiceError as error:
        sys.exit(f"error: {error}")
    for note in translation.notes:
        typer.echo(note, err=True)
    os.environ.update(translation.environment)
    defaults = {translation.command: translation.defaults}
    app(translation.arguments, prog_name="tokenloom", default_map=defaults)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except (ServiceError, TokenloomError, UnicodeDecodeError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error
