"""The `tokenloom` program."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from tokenloom import __version__
from tokenloom_cli.commands import services, tools
from tokenloom_cli.commands.help import Command, Program
from tokenloom_cli.compat.translation import translate
from tokenloom_service.process import ServiceError

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Serve and call": [services.serve, tools.chat, tools.batch],
    "Manage": [tools.status, tools.reload, tools.drain, tools.doctor, tools.bench],
    "Run one service": [services.registry, services.worker, services.gateway, services.store],
}

app = typer.Typer(
    cls=Program,
    help="Serve language models over HTTP and gRPC. Start with: tokenloom serve",
    epilog="`tokenloom COMMAND --help` lists a command's options. Each option is also a variable: "
    "--max-model-len is TOKENLOOM_MAX_MODEL_LEN.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # they would print local variables, secrets among them
)
for _group, _functions in _COMMANDS.items():
    for _function in _functions:
        app.command(cls=Command, rich_help_panel=_group)(_function)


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


def run() -> None:
    try:
        translation = translate("".join(sys.argv[1:2]), sys.argv[2:], _valued_flags_of_serve)
    except ServiceError as error:
        sys.exit(f"error: {error}")
    if translation is None:
        app(prog_name="tokenloom")
        return
    for note in translation.notes:
        typer.echo(note, err=True)
    os.environ.update(translation.environment)
    defaults = {translation.command: translation.defaults}
    app(translation.arguments, prog_name="tokenloom", default_map=defaults)


def _valued_flags_of_serve() -> set[str]:
    options = typer.main.get_command(app).commands["serve"].params  # type: ignore[attr-defined]
    valued = (option for option in options if not getattr(option, "is_flag", False))
    return {flag for option in valued for flag in option.opts if flag.startswith("-")}
