"""Decides, from a request and its prompt, how the answer is guided and how it is read."""

import time
from array import array
from collections import Counter

from tokenloom._errors import TokenloomError
from tokenloom._rpc.failures import invalid
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.engine.sequence import Guide
from tokenloom_worker.serving.served_model import ServedModel
from tokenloom_worker.text import tools
from tokenloom_worker.text.grammar import answer_grammar
from tokenloom_worker.text.guides import ReasoningBudget
from tokenloom_worker.text.splitter import Calling, Splitter, Thinking
from tokenloom_worker.text.transcript import Transcript

_LOOSENING_SECONDS = 5
_CUE_TOKENS = 16  # enough for a think marker, a byte a token, and the line breaks after it


def grammar_field(spec: pb.GenerationSpec) -> str:
    """The field that puts the answer under a grammar, if any does."""
    return spec.output_format.WhichOneof("kind") or ("tools" if tools.offered(spec.chat) else "")


def shape_answer(
    spec: pb.GenerationSpec, prompt: list[int], resolved: pb.Parameters, model: ServedModel
) -> tuple[Transcript, Guide | None]:
    chat_format, field = model.check_generates(), grammar_field(spec)
    chat, formatted = spec.HasField("chat"), field not in ("", "tools")
    forced = formatted or spec.chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if forced and spec.chat.continue_final_message:
        problem = "cannot be combined with structured output or a required call"
        raise invalid("continue_final_message", problem, "unsupported_parameter")
    thinking = _thinking(spec.chat, prompt, forced, model) if chat else None
    calling = _calling(spec, prompt, resolved.seed, forced, model)
    continues = model.continues_prompts and (not chat or spec.chat.continue_final_message)
    # The first word of a SentencePiece model's answer has a space before it, which is not sent.
    spaced = forced and not continues and model.tokenizer.drops_first_space
    guide = None
    if field:
        guide, spaced = _grammar_guide(spec, thinking, calling, spaced, model)
    if thinking and (budget := _reasoning_budget(spec.chat, thinking)) is not None:
        guide = ReasoningBudget(budget, thinking, model.tokenizer, guide)

    transcript = Transcript(
        model.tokenizer,
        frozenset(model.info.end_token_ids),
        resolved,
        # After the anchor, a first space is kept: the format has then counted it.
        model.tokenizer.anchor if formatted and not spaced else prompt if continues else (),
        end_texts=chat_format.stops if chat and not formatted else (),
        splitter=Splitter(thinking, calling),
        markers=chat_format.markers if field else chat_format.think_markers if thinking else (),
    )
    return transcript, guide


def _thinking(
    chat: pb.Chat, prompt: list[int], forced: bool, model: ServedModel
) -> Thinking | None:
    chat_format = model.check_generates()
    start, end = chat_format.think_markers
    if chat.continue_final_message and chat.messages:
        so_far = chat.messages[-1].content
        return Thinking(start, end, True) if start in so_far and end not in so_far else None
    cue = model.tokenizer.decode(prompt[-_CUE_TOKENS:]).rstrip()
    if cue.endswith(start):
        return Thinking(start, end, begun=True)
    # A fine-tune may think although its template does not say so, but a grammar must not tempt it.
    unwanted = forced and (not chat_format.thinks or chat.reasoning_effort == "none")
    return None if unwanted or cue.endswith(end) else Thinking(start, end, begun=False)


def _calling(
    spec: pb.GenerationSpec, prompt: list[int], seed: int, forced: bool, model: ServedModel
) -> Calling | None:
    if not (offered := tools.offered(spec.chat)):
        return None
    form = model.check_generates().call_format
    names = [spec.chat.tool_name] if spec.chat.tool_name else [tool.name for tool in offered]
    key = b"%d %d %b" % (seed, spec.choice_index, array("i", prompt).tobytes())
    return Calling(form, names, after_text=bool(form.trigger) and not forced, key=key)


def _reasoning_budget(chat: pb.Chat, thinking: Thinking) -> int | None:
    if chat.reasoning_effort == "none" and thinking.begun and not chat.continue_final_message:
        return 0  # this template has no switch
    return chat.reasoning_budget if chat.HasField("reasoning_budget") else None


def _grammar_guide(
    spec: pb.GenerationSpec,
    thinking: Thinking | None,
    calling: Calling | None,
    spaced: bool,
    model: ServedModel,
) -> tuple[Guide, bool]:
    """The guide, and whether it allows a first space that is no part of the answer."""
    field = grammar_field(spec)
    if not model.info.end_token_ids:
        raise invalid(field, "needs a model that has an end token", "unsupported_parameter")
    loose = [f"tools[{i}].parameters" for i, tool in enumerate(spec.chat.tools) if not tool.strict]
    failures: Counter[str] = Counter()
    give_up_at = time.monotonic() + _LOOSENING_SECONDS
    while True:
        grammar = answer_grammar(spec, thinking, calling, failures)
        try:
            guide = model.guides.following(grammar, field)
            break
        except TokenloomError as error:
            failures[error.field] += 1
            if error.field not in loose or time.monotonic() > give_up_at:
                raise
    if not spaced or model.guides.may_start_with_a_space(grammar):
        return guide, False
    grammar = answer_grammar(spec, thinking, calling, failures, spaced=True)
    return model.guides.following(grammar, field), True
