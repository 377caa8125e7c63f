"""The text side of a model that generates: all that preparing a request needs."""

from contextlib import suppress
from copy import copy
from functools import cached_property, partial

from tokenloom.v1.model_pb2 import Model
from tokenloom_worker.runtimes.pipeline.images import ImageReader
from tokenloom_worker.runtimes.pipeline.served import ServedModel
from tokenloom_worker.runtimes.pipeline.tokenizing import encode_input
from tokenloom_worker.text.formats.answer_format import AnswerFormat
from tokenloom_worker.text.grammar.guides import Guides


class TextModel:
    def __init__(self, model: ServedModel) -> None:
        assert model.chat_format
        self.info = model.info
        self.tokenizer = model.tokenizer
        self.chat_format = model.chat_format
        self.encode = partial(encode_input, model)
        # An encoder-decoder model answers a prompt instead of continuing it.
        self.continues_prompts = not (model.backend and model.backend.encoder)
        vision = model.backend and model.backend.vision
        self.images = ImageReader(vision, model.chat_format) if vision else None

    @cached_property
    def guides(self) -> Guides:
        """For the base format, and for any answer that is not a chat's."""
        markers = self.grammar_markers(self.chat_format.base_format)
        return Guides(self.tokenizer, self.info.vocab_size, self.info.end_token_ids, markers)

    def guides_for(self, form: AnswerFormat) -> Guides:
        return self.guides if form is self.chat_format.base_format else self._own_guides

    def grammar_markers(self, form: AnswerFormat) -> frozenset[str]:
        """The control tokens that count as text under a grammar."""
        return form.markers(self.tokenizer.control_pattern, with_calls=True)

    @cached_property
    def _own_guides(self) -> Guides:
        return self.guides.with_markers(self.grammar_markers(self.chat_format.answer_format))

    def described_as(self, info: Model) -> "TextModel":
        """For an adapter, which shares all that its base has built."""
        adapted = copy(self)
        adapted.info = info
        return adapted

    def warm_up(self) -> None:
        """Builds now what would otherwise hold a serving worker's heartbeats up."""
        self.tokenizer.warm_up()
        with suppress(Exception):  # if grammars cannot use this vocabulary, only grammars fail
            self.guides.warm_up()
            self._own_guides.warm_up()
