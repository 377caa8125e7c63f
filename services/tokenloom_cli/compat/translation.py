"""Turns a command line of TGI, vLLM or FastChat into our own."""

import os
from collections.abc import Callable, Collection, Sequence

from tokenloom_cli.compat import fastchat, tgi, vllm
from tokenloom_cli.compat.rules import Translation


def translate(
    command: str, arguments: Sequence[str], valued_flags: Callable[[], Collection[str]]
) -> Translation | None:
    """None for a command that only tokenloom has. `valued_flags` gives those of `serve`."""
    if command in fastchat.PROGRAMS or command in fastchat.INSTEAD:
        return fastchat.translate(command, arguments)
    if command != "serve":
        return None
    ours = valued_flags()
    from_vllm = vllm.translate(arguments, ours)
    translation = tgi.translate(from_vllm.arguments[1:], os.environ, ours)
    translation.notes += from_vllm.notes
    translation.environment |= from_vllm.environment
    return translation
