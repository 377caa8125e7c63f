"""The worker's text handling without a network: a test writes the model's tokens itself."""

import json
from types import SimpleNamespace

import numpy as np

from harness.models import vocabulary
from tokenloom.internal import requests
from tokenloom.internal.deltas import JoinedDeltas
from tokenloom.v1.model_pb2 import Model
from tokenloom_worker.checkpoint.defaults import default_parameters
from tokenloom_worker.engine.ending import Ending
from tokenloom_worker.runtimes.pipeline.prepare import prepare
from tokenloom_worker.runtimes.pipeline.text_model import TextModel
from tokenloom_worker.text.chat.format import ChatFormat
from tokenloom_worker.text.chat.templating.templates import JinjaTemplate, turn_markers
from tokenloom_worker.text.tokenizer import Tokenizer


class RefusedError(AssertionError):
    """The grammar did not allow a token."""


def text_model(template, controls=(), ends=(), pretrained=None, **options):
    """`ends` are the control tokens that the checkpoint's config would name as end tokens."""
    pretrained = pretrained or vocabulary.pretrained(template, **options)
    pretrained.add_tokens([*controls, *ends], special_tokens=True)
    jinja = JinjaTemplate(pretrained)
    tokenizer = Tokenizer(pretrained, turn_markers(jinja, pretrained), closes=False)
    chat_format = ChatFormat(jinja, tokenizer)
    end_ids = [pretrained.eos_token_id, *pretrained.convert_tokens_to_ids(list(ends))]
    info = Model(
        names=["text"],
        context_length=2**17,
        vocab_size=tokenizer.size,
        defaults=default_parameters({}),
        end_token_ids=dict.fromkeys([*end_ids, *chat_format.end_ids]),
    )
    backend = SimpleNamespace(encoder=None, vision=None)
    parts = {"tokenizer": tokenizer, "chat_format": chat_format, "backend": backend}
    return TextModel(SimpleNamespace(info=info, **parts))


def start_of(messages, **options):
    return requests.chat_start(messages, {"seed": 1} | options)


def prompt_of(model, messages=({"role": "user", "content": "Hi"},), **options):
    accepted = prepare(start_of(messages, **options), model).accepted
    return model.tokenizer.decode(accepted.prompt_token_ids)


def ids_of(model, text):
    """Up to the first end token, which is added if the text has none."""
    ids = [*model.tokenizer.encode(text), model.info.end_token_ids[0]]
    return ids[: 1 + next(i for i, id_ in enumerate(ids) if id_ in model.info.end_token_ids)]


def deltas_of(model, prepared, ids):
    """A delta for each token, all of which the grammar must allow."""
    deltas, guide = [], prepared.sequence.guide
    for id_ in ids:
        allowed = guide and guide.allowed()
        if allowed is not None and not np.unpackbits(allowed, bitorder="little")[id_]:
            raise RefusedError(model.tokenizer.decode(ids[: len(deltas) + 1]))
        if guide:
            guide.advance(id_)
        ending = Ending.TOKEN if id_ in model.info.end_token_ids else None
        deltas.append(prepared.transcript.push(id_, ending))
    return deltas


def joined(deltas):
    answer = JoinedDeltas()
    for delta in deltas:
        answer.add(delta)
    return answer.whole()


def parts_of(answer):
    calls = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
    return answer.reasoning, answer.text, calls


def written_by(model, text, messages, **options):
    """The answer if the model tries to write `text`."""
    prepared = prepare(start_of(messages, **options), model)
    return joined(deltas_of(model, prepared, ids_of(model, text)))


def resumed(model, start, accepted, delivered):
    """What a replica prepares, after the tokens in `delivered`."""
    again = type(start)()
    again.CopyFrom(start)
    again.resume.accepted.CopyFrom(accepted)
    again.resume.token_ids.extend(delivered)
    return prepare(again, model)
