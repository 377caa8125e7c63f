"""Takes a Start through the threads that tokenize its prompt and compile its grammar."""

from dataclasses import replace
from functools import partial

from tokenloom.v1.generate_pb2 import Start
from tokenloom.v1.model_pb2 import Model
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.threads import FairPool, TextPool, Ticket
from tokenloom_worker.runtimes.pipeline.answer import SlowGrammarError, grammar_field
from tokenloom_worker.runtimes.pipeline.images import work_bytes
from tokenloom_worker.runtimes.pipeline.prepare import Prepared, prepare, read_prompt
from tokenloom_worker.runtimes.pipeline.text_model import TextModel

_REPLAY_BYTES = 64  # replaying a token takes about as long as tokenizing this many bytes


class Preparer:
    def __init__(self, model: TextModel) -> None:
        self._model = model
        self._text = TextPool("text")
        # A grammar's cost cannot be predicted, so every grammar first gets a short try.
        self._quick_grammars, self._slow_grammars = TextPool("grammar"), FairPool("slow-grammar")

    async def prepare(self, start: Start, owner: Owner, adapter: Model | None = None) -> Prepared:
        spec, model = start.spec, self._model.described_as(adapter) if adapter else self._model
        replay_bytes = _REPLAY_BYTES * len(start.resume.token_ids)
        ticket = Ticket(
            owner,
            start.ByteSize() + replay_bytes + work_bytes(spec.chat),
            spec.priority,
            start.HasField("resume"),
        )
        if not grammar_field(spec):
            return await self._text.run(ticket, partial(prepare, start, model))
        prompt = await self._text.run(ticket, partial(read_prompt, start, model))
        compiling = partial(prepare, start, model, prompt)
        chat_bytes = sum(message.ByteSize() for message in spec.chat.messages)
        ticket = replace(ticket, size_bytes=spec.ByteSize() - chat_bytes + replay_bytes)
        try:
            return await self._quick_grammars.run(ticket, partial(compiling, hurried=True))
        except SlowGrammarError:
            return await self._slow_grammars.run(ticket, compiling)

    def close(self) -> None:
        for pool in (self._text, self._quick_grammars, self._slow_grammars):
            pool.close()
