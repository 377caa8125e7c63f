"""The generated reference is up to date, and --help is fit to read."""

import re

import pytest
import typer

from tokenloom_cli.main import app
from tools import reference

PROGRAM = typer.main.get_command(app)


def test_the_pages_are_up_to_date():
    saved = {path: path.read_text() for path in reference.FOLDER.iterdir()}

    assert saved == reference.pages(), "run `make reference`, and commit the result"


@pytest.mark.parametrize("command", [PROGRAM, *PROGRAM.commands.values()], ids=lambda c: c.name)
def test_help_has_every_option_in_80_columns_and_no_noise(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = command.get_help(command.make_context(command.name, [], resilient_parsing=True))
    text = re.sub(r"\x1b\[\d+m", "", text)
    flags = {each.opts[0] for each in command.params if not getattr(each, "hidden", False)}

    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"<\w|\bNone\b|\[x[<>]", text)
    assert set(re.findall(r"^  (--[\w-]+)", text, re.M)) == {f for f in flags if f[0] == "-"}
    assert all(len(re.findall(r"^  --", group, re.M)) <= 10 for group in text.split("\n\n"))
