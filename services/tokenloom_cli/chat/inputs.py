"""Where a chat's messages come from."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from tokenloom_cli.chat.display import remark

_END_OF_MESSAGE = " __END_OF_A_MESSAGE_47582648__\n"  # of FastChat's programmatic style


def typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    session: PromptSession[str] = PromptSession(
        "> ", multiline=True, key_bindings=keys, prompt_continuation="  "
    )
    remark("Alt+Enter starts a new line, Ctrl-C stops an answer and Ctrl-D leaves. See /help.")
    with suppress(EOFError):
        while True:
            print()
            with suppress(KeyboardInterrupt):
                yield session.prompt()


def piped() -> Iterator[str]:
    return (line.removeprefix("\ufeff") for line in sys.stdin)


def delimited() -> Iterator[str]:
    message = ""
    for line in sys.stdin:
        if (message := message + line).endswith(_END_OF_MESSAGE):
            print(f"[!OP:USER]: {(message := message.removesuffix(_END_OF_MESSAGE))}", flush=True)
            yield message
            message = ""
