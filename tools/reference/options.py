"""The page of options, from the commands that also write --help."""

import re
import textwrap

import typer

from tokenloom_cli.commands import help
from tokenloom_cli.main import app
from tools.reference.markdown import code, link, span, table

_INTRODUCTION = """\
To set an option, give its flag or its variable. A flag wins over a variable, and an empty variable
counts as unset. A switch's variable takes `1` or `true`. `serve` also reads its options from a
[config file](../config.md).

```sh
tokenloom serve MODEL --max-model-len 4096
TOKENLOOM_MAX_MODEL_LEN=4096 tokenloom serve MODEL
```

`tokenloom COMMAND --help` prints the same lists. `serve` also takes the flags of
[vLLM](../from-vllm.md) and [TGI](../migrating.md#tgi), which are not listed here."""
_HEADINGS = ("Option", "Variable", "Default", "Meaning")


def page():
    commands = typer.main.get_command(app).commands
    yield "# Options"
    yield _INTRODUCTION
    yield "Commands: " + ", ".join(map(link, commands))
    for name, command in commands.items():
        yield f"## {name}"
        yield f"```sh\n{help.usage(command)}\n```"
        for paragraph in command.help.split("\n\n"):
            is_example = paragraph.startswith(" ")
            yield f"```sh\n{textwrap.dedent(paragraph)}\n```" if is_example else paragraph
        rows = [_row(each.metavar, each) for each in help.arguments_of(command)]
        for group, options in help.grouped(help.options_of(command)).items():
            rows += [(f"**{group}**", "", "", "")] if rows else []
            rows += [_row(help.spelling(option), option) for option in options]
        yield table(_HEADINGS, rows)


def _row(term, parameter):
    """An option with no fixed default ends its help with what it does instead."""
    meaning, _, described = parameter.help.partition(" Default: ")
    if bounds := span(parameter.min, parameter.max):
        meaning += f" Range: {bounds}."
    default = code(help.default_of(parameter)) or described.removesuffix(".")
    return code(term), code(parameter.envvar or ""), _as_text(default), _as_text(meaning)


def _as_text(text):
    return re.sub(r"(?<![\w`-])--[a-z][a-z-]+", r"`\g<0>`", text).replace(" * ", " `*` ")
