"""The turns of a chat, and the commands that change them."""

import re
import sys
import time
from dataclasses import dataclass, field

from tokenloom import ChatOptions, Client, Generation, TokenloomError
from tokenloom.v1.model_pb2 import CAPABILITY_IMAGES
from tokenloom_cli.chat import attachments, display, inputs, saved
from tokenloom_cli.chat.attachments import Content, Part
from tokenloom_cli.chat.display import printable, remark
from tokenloom_cli.chat.saved import Turn
from tokenloom_service.process import ServiceError

_COMMAND = re.compile(
    r"(?:/|!!)(?:(exit|quit|help|reset|remove|regen|regenerate)|(save|load|image)(?:\s+(.+))?)"
)
_HELP = """/image PATH  Show an image with your next message
/reset       Start again, keeping the system message
/remove      Drop the last question and its answer
/regen       Answer the last question again
/save NAME   Write the chat to NAME.json
/load NAME   Read a chat, FastChat's too
/exit        Leave"""


@dataclass
class Conversation:
    client: Client
    options: ChatOptions
    style: str  # "markdown", "plain" or "programmatic"
    remembers: bool
    turns: list[Turn] = field(default_factory=list)
    _images: list[Part] = field(default_factory=list)  # for the next message
    _forgotten: int = 0  # turns after the system message that no longer fit the context

    def run(self) -> None:
        """In a terminal, a failure ends only its own turn."""
        interactive = sys.stdin.isatty() and self.style != "programmatic"
        source = inputs.delimited if self.style == "programmatic" else inputs.piped
        for text in filter(None, map(str.strip, inputs.typed() if interactive else source())):
            command = _COMMAND.fullmatch(text)
            if command and command[1] in ("exit", "quit"):
                return
            try:
                if command:
                    self._obey(command[1] or command[2], command[3] or "")
                elif interactive and re.fullmatch(r"(/|!!)[a-z]+", text):
                    remark(f"There is no command {text}.\n{_HELP}")
                else:
                    content, self._images = attachments.with_text(self._images, text), []
                    self._answer(self.turns if self.remembers else self._system, content)
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except (TokenloomError, ServiceError) as error:
                if not interactive:
                    raise
                print(printable(f"error: {error}"), file=sys.stderr)

    @property
    def _system(self) -> list[Turn]:
        return [turn for turn in self.turns[:1] if turn["role"] == "system"]

    def _obey(self, command: str, name: str) -> None:
        if command == "help":
            remark(_HELP)
        elif command == "image":
            self._attach(name)
        elif command == "save":
            replaced = saved.save(path := saved.path_of(name), self.turns)
            remark(f"Saved to {path}{', in place of the chat that was there' * replaced}")
        elif command == "load":
            self.turns, self._forgotten = saved.load(saved.path_of(name)), 0
            for turn in self.turns:
                remark(f"{turn['role']}: {attachments.as_shown(turn['content'])}")
        elif command == "reset":
            self.turns, self._forgotten, self._images = self._system, 0, []
            remark("Starting again.")
        elif not (asked := [i for i, turn in enumerate(self.turns) if turn["role"] == "user"]):
            remark("There is no question yet.")
        elif command == "remove":
            self.turns, self._forgotten = self.turns[: asked[-1]], 0
            remark("Removed the last exchange.")
        else:
            self._answer(self.turns[: asked[-1]], self.turns[asked[-1]]["content"])

    def _attach(self, typed: str) -> None:
        model = self.client.describe(self.options.get("model"))
        if model.capabilities and CAPABILITY_IMAGES not in model.capabilities:  # none until loaded
            raise ServiceError(f"the model {model.names[0]} takes only text")
        self._images += attachments.read_parts(typed)
        count = len(self._images)
        remark(f"Your next message will have {count} image{'s' * (count > 1)}.")

    def _answer(self, earlier: list[Turn], content: Content) -> None:
        """An answer that is interrupted is kept as far as it got."""
        question, pieces, arrivals = {"role": "user", "content": content}, [], []
        showing = display.as_markdown if self.style == "markdown" else display.as_plain_text
        with self._ask(earlier, question) as generation:
            print("[!OP:ASSISTANT]: " if self.style == "programmatic" else "", end="")
            try:
                with showing() as show:
                    for delta in generation:
                        pieces.append(delta.text)
                        arrivals.append(time.monotonic())
                        show(delta)
            finally:
                if pieces:
                    answer = {"role": "assistant", "content": "".join(pieces)}
                    self.turns = [*earlier, question, answer]
            result = generation.result()
        for move in generation.moves:
            remark(f"(worker {move.worker_id} took over after {move.position} tokens)")
        if sys.stderr.isatty() and (seconds := arrivals[-1] - arrivals[0]):
            tokens = result.usage.completion_tokens or len(pieces)  # an upstream may tell none
            cut = ", cut short by the limit" * (result.finish_reason == "length")
            remark(f"{tokens} tokens, {(tokens - 1) / seconds:.1f} tokens/s{cut}")

    def _ask(self, earlier: list[Turn], question: Turn) -> Generation:
        """Leaves the oldest exchanges out for as long as the context is too short."""
        system = self._system
        while True:
            recent = earlier[len(system) + self._forgotten :]
            try:
                return self.client.chat([*system, *recent, question], **self.options)
            except TokenloomError as error:
                is_full = (error.reason, error.field) == ("image_too_large", "messages")
                if not (is_full or error.reason == "context_length_exceeded") or not recent:
                    raise
                self.client.chat([*system, question], **self.options).cancel()  # would it ever fit?
                self._forgotten += 2
                remark("(the context is full: forgetting the oldest exchange)")
