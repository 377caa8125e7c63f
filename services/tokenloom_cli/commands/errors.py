"""How a command fails: with one line, and exit status 1."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from tokenloom import TokenloomError
from tokenloom_service.process import ServiceError


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except (ServiceError, TokenloomError, UnicodeDecodeError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error
