"""Turns a Start into a validated sequence. This runs on a thread, since tokenizing can be slow."""

from collections import abc
from copy import deepcopy
from dataclasses import dataclass, fields
from typing import NamedTuple

from tokenloom import TokenloomError
from tokenloom.internal.images import count_images
from tokenloom.internal.parameters import SCALAR_TYPES, value_of
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.internal.thinking import SWITCH_FIELD
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import Model
from tokenloom_worker.batch import BLOCK_TOKENS
from tokenloom_worker.engine.ending import ending_at
from tokenloom_worker.engine.sequence import Guide, GuideError, SamplingParams, Sequence
from tokenloom_worker.fairness import Owner
from tokenloom_worker.host.checks import parameters
from tokenloom_worker.runtimes.pipeline.images import ImageFile, Shown
from tokenloom_worker.runtimes.pipeline.schemas import shape_leniently
from tokenloom_worker.runtimes.pipeline.served import adapter_id
from tokenloom_worker.runtimes.pipeline.text_model import TextModel
from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.chat.turns import template_kwargs
from tokenloom_worker.text.decode.transcript import Transcript
from tokenloom_worker.text.tokenizer import MAX_TOKENS, TooManyTokensError

# The error for a long prompt gives its exact length, unless the excess is more than this.
_COUNTED_EXCESS_TOKENS = 2**15
# The engine takes these parameters as they are.
_SAMPLING_SCALARS = [field.name for field in fields(SamplingParams) if field.name in SCALAR_TYPES]


@dataclass(frozen=True)
class Prepared:
    accepted: pb.Accepted
    sequence: Sequence
    transcript: Transcript
    # The answer was resumed under a shorter context than it began with, so it may be cut short.
    shortened: bool
    grammar_field: str
    image_files: abc.Mapping[bytes, ImageFile]  # by digest


class Prompt(NamedTuple):
    ids: list[int]
    shown: Shown | None


def read_prompt(start: pb.Start, model: TextModel) -> Prompt:
    """The first half of `prepare`."""
    spec, given = start.spec, _given_parameters(start)
    _check_spec(spec, model)
    if start.HasField("resume"):
        _check_resume(start.resume, model)
        tools.check_tools(spec.chat)  # as rendering the chat would have
        prompt = _listed(start.resume.accepted.prompt_token_ids, spec, model)
        _, shown = _encode_with_images(spec, model, MAX_TOKENS)
    else:
        parameters.check(spec.parameters, model.info.vocab_size)  # before the slow part
        prompt, shown = _encode_with_images(spec, model, model.info.context_length)
        prompt = prompt if shown else _encode(spec, model)
    reads_only = given.HasField("max_tokens") and not given.max_tokens
    if reads_only and spec.HasField("chat"):
        raise invalid("max_tokens", "must be at least 1 in a chat, not 0")
    _check_prompt(prompt, spec, model, room=0 if reads_only else 1)
    return Prompt(prompt, shown)


def prepare(
    start: pb.Start, model: TextModel, read: Prompt | None = None, hurried: bool = False
) -> Prepared:
    """`read` is from `read_prompt`. If `hurried`, may raise SlowGrammarError."""
    spec, info, resume = start.spec, model.info, start.resume
    prompt, shown = read or read_prompt(start, model)
    reader = model.images if shown else None
    resolved = parameters.resolve(_given_parameters(start), info, len(prompt))
    shape, ignored = shape_leniently(start, prompt, resolved, model, hurried)
    transcript, guide = shape.transcript, shape.guide
    if spec.HasField("chat"):
        ignored = _ignored_hints(spec.chat, model) + ignored
    _replay(start, transcript, guide, model, len(prompt))
    sequence = Sequence(
        prompt,
        to_sampling_params(transcript.parameters, info, spec.choice_index),
        credit=start.window,
        generated=resume.token_ids,
        owner=Owner.of(start.caller, start.request_id),
        priority=spec.priority,
        cache_salt=spec.cache_salt,
        adapter_id=adapter_id(info),
        guide=guide,
        top_logprobs=spec.logprobs.top if spec.HasField("logprobs") else None,
        first_unscored=resume.prompt_logprob_count if spec.logprobs.prompt else None,
        images=reader.place(prompt, shown) if reader and shown else None,
    )
    sequence.digest(len(prompt) // BLOCK_TOKENS - 1)  # here, rather than between the engine's steps
    accepted = pb.Accepted(
        prompt_token_ids=prompt,
        parameters=resolved,
        model=info.names[0],
        model_fingerprint=info.model_fingerprint,
        numerics_id=info.numerics_id + (f"+{reader.vision.numerics_id}" if reader else ""),
        tool_loosening=shape.tool_loosening,
        ignored=ignored,
    )
    accepted.parameters.answer_format = shape.format_id
    promised = (resume.updates[-1] if resume.updates else resume.accepted).parameters.max_tokens
    shortened = transcript.parameters.max_tokens < promised
    files = shown.files if shown else {}
    return Prepared(accepted, sequence, transcript, shortened, tools.grammar_field(spec), files)


def _ignored_hints(chat: pb.Chat, model: TextModel) -> list[str]:
    switched_on = template_kwargs(chat).get("enable_thinking") is True
    in_vain = switched_on and not model.chat_format.thinks
    return model.chat_format.ignored(chat) + ([SWITCH_FIELD] if in_vain else [])


def to_sampling_params(resolved: pb.Parameters, model: Model, choice_index: int) -> SamplingParams:
    end_ids = () if resolved.ignore_eos else model.end_token_ids
    return SamplingParams(
        **{name: value_of(resolved, name) for name in _SAMPLING_SCALARS},
        ending_ids=frozenset((*end_ids, *resolved.stop_token_ids)),
        choice_index=choice_index,
        logit_bias=dict(resolved.logit_bias),
    )


def _check_spec(spec: pb.GenerationSpec, model: TextModel) -> None:
    parameters.check_spec(spec)
    if spec.logprobs.prompt and not model.continues_prompts:
        problem = "are not defined for an encoder-decoder model"
        raise invalid("prompt_logprobs", problem, Reason.UNSUPPORTED_PARAMETER)
    parameters.check_beside_grammar(spec.parameters, tools.grammar_field(spec))


def _given_parameters(start: pb.Start) -> pb.Parameters:
    return start.resume.accepted.parameters if start.HasField("resume") else start.spec.parameters


def _encode_with_images(
    spec: pb.GenerationSpec, model: TextModel, room: int
) -> tuple[list[int], Shown | None]:
    """Gives nothing for a request without images."""
    if not (model.images and count_images(spec.chat)):
        return [], None
    if spec.logprobs.prompt:
        raise invalid("prompt_logprobs", "are not defined for images", Reason.UNSUPPORTED_PARAMETER)
    try:
        ids, shown = model.images.encode(spec.chat, spec.cache_salt, room)
    except TooManyTokensError:
        raise _too_long(f"with their images, at least {room + 1}", spec, model) from None
    if spec.HasField("truncate_prompt_tokens") and len(ids) > spec.truncate_prompt_tokens:
        problem = f"cannot cut a chat with images, and this one has {len(ids)} tokens"
        raise invalid("truncate_prompt_tokens", problem, Reason.UNSUPPORTED_PARAMETER)
    return ids, shown


def _encode(spec: pb.GenerationSpec, model: TextModel) -> list[int]:
    truncates = spec.HasField("truncate_prompt_tokens")
    if spec.HasField("prompt_token_ids"):
        ids = spec.prompt_token_ids.ids
        return _truncate(ids, spec, model) if truncates else _listed(ids, spec, model)
    most = MAX_TOKENS if truncates else model.info.context_length + _COUNTED_EXCESS_TOKENS
    try:
        if truncates:
            return _truncate(model.encode(_kept_text(spec, model), most), spec, model)
        # Megabytes that cannot fit are refused before they are rendered.
        texts = (text for m in spec.chat.messages for text in (m.content, m.name, m.tool_call_id))
        characters = len(spec.prompt) + sum(map(len, texts))
        if (
            fewest := characters // model.tokenizer.longest_token_chars
        ) > model.info.context_length:
            raise _too_long(f"at least {fewest}", spec, model)
        return model.encode(spec, most)
    except TooManyTokensError:
        raise _too_long(f"at least {most + 1}", spec, model) from None


def _kept_text(spec: pb.GenerationSpec, model: TextModel) -> pb.GenerationSpec:
    # Twice the text that the context can hold, so the cut is too far back to change a kept token.
    most_chars = 2 * model.info.context_length * model.tokenizer.longest_token_chars
    kept = slice(most_chars) if spec.keep_prompt_start else slice(-most_chars, None)
    if spec.HasField("prompt"):
        return pb.GenerationSpec(prompt=spec.prompt[kept], no_special_tokens=spec.no_special_tokens)
    spec = deepcopy(spec)
    for message in spec.chat.messages:
        message.content = message.content[kept]
    return spec


def _listed(ids: abc.Sequence[int], spec: pb.GenerationSpec, model: TextModel) -> list[int]:
    if len(ids) > model.info.context_length:  # before each id becomes an object
        raise _too_long(str(len(ids)), spec, model)
    return list(ids)


def _truncate(ids: abc.Sequence[int], spec: pb.GenerationSpec, model: TextModel) -> list[int]:
    keep, context = min(spec.truncate_prompt_tokens, len(ids)), model.info.context_length
    if keep >= context:
        keep = context - max(1, min(spec.parameters.max_tokens or context, context // 2))
    if spec.keep_prompt_start:
        is_wrapped = spec.HasField("prompt") and not spec.no_special_tokens
        suffix = model.tokenizer.suffix[: keep - 1] if is_wrapped and keep < len(ids) else []
        return [*ids[: keep - len(suffix)], *suffix]
    bos = ids[:1] if keep > 1 and ids[0] == model.tokenizer.bos_id else []
    return [*bos, *ids[len(ids) - keep + len(bos) :]]


def _check_prompt(prompt: list[int], spec: pb.GenerationSpec, model: TextModel, room: int) -> None:
    if not prompt:
        raise invalid(_input_field(spec), "must have at least one token")
    if len(prompt) + room > model.info.context_length:
        raise _too_long(str(len(prompt)), spec, model)
    if model.info.vocab_size <= max(prompt) < model.tokenizer.size:
        token = quoted(model.tokenizer.decode([max(prompt)]))
        problem = (
            f"holds the token {token}, which has no embedding: the tokenizer has "
            f"{model.tokenizer.size} tokens, and the model {model.info.vocab_size}"
        )
        raise invalid(_input_field(spec), problem)
    parameters.check_token_ids(prompt, model.info.vocab_size, _input_field(spec))


def _too_long(tokens: str, spec: pb.GenerationSpec, model: TextModel) -> TokenloomError:
    problem = (
        f"too long: {tokens} tokens, and the model's maximum context length is "
        f"{model.info.context_length} tokens, the answer included"
    )
    return invalid(_input_field(spec), problem, Reason.CONTEXT_LENGTH_EXCEEDED)


def _input_field(spec: pb.GenerationSpec) -> str:
    return "messages" if spec.HasField("chat") else "prompt"


def _check_resume(resume: pb.Resume, model: TextModel) -> None:
    if resume.accepted.model_fingerprint != model.info.model_fingerprint:
        message = "resume is for another model_fingerprint: weights, tokenizer or template differ"
        raise Reason.FINGERPRINT_MISMATCH.error(message, "resume")
    if len(resume.token_ids) > model.info.context_length:
        raise invalid("resume", "has more tokens than the model's context")
    parameters.check_token_ids(resume.token_ids, model.info.vocab_size, "resume")
    positions = [update.position for update in resume.updates]
    if positions != sorted(positions) or max(positions, default=0) > len(resume.token_ids):
        raise invalid("resume", "has updates out of order, or beyond its tokens")


def _replay(
    start: pb.Start,
    transcript: Transcript,
    guide: Guide | None,
    model: TextModel,
    prompt_tokens: int,
) -> None:
    resume = start.resume

    def push_until(position: int) -> None:
        params = to_sampling_params(transcript.parameters, model.info, start.spec.choice_index)
        for token_id in resume.token_ids[transcript.tokens : position]:
            if transcript.finished:
                raise invalid("resume", "has tokens after the end of the answer")
            transcript.push(token_id, ending_at(token_id, transcript.tokens + 1, params))

    for update in resume.updates:
        push_until(update.position)
        transcript.parameters = parameters.resolve(update.parameters, model.info, prompt_tokens)
    push_until(len(resume.token_ids))
    try:
        if guide:
            for token_id in resume.token_ids:
                guide.advance(token_id)
    except GuideError as error:
        raise invalid("resume", f"has tokens that break its format: {error}") from error
