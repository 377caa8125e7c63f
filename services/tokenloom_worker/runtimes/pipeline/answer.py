"""Decides, from a request and its prompt, how the answer is guided and how it is read."""

from collections import Counter
from typing import NamedTuple

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.engine.sequence import Guide
from tokenloom_worker.runtimes.pipeline.reading import choose_format, reading_of, reasoning_budget
from tokenloom_worker.runtimes.pipeline.text_model import TextModel
from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.decode.splitter import Reading, Splitter
from tokenloom_worker.text.decode.transcript import Transcript
from tokenloom_worker.text.grammar.answer import Grammar, answer_grammar
from tokenloom_worker.text.grammar.guides import Guides, ReasoningBudget

# Limits on the processor time to compile a whole grammar. A resume gets far more time, because a
# slower worker must be able to compile what another worker has compiled.
_COMPILE_SECONDS, _HURRIED_SECONDS, _RESUMED_SECONDS = 2, 0.1, 30
_LOOSEST = 2  # a tool that was loosened this often takes any object as its arguments


class SlowGrammarError(Exception):
    """The grammar needs more time than a hurried compilation has."""


class Shape(NamedTuple):
    transcript: Transcript
    guide: Guide | None
    tool_loosening: list[int]  # as in Accepted
    format_id: str  # as Parameters.answer_format


def shape_answer(
    start: pb.Start, prompt: list[int], resolved: pb.Parameters, model: TextModel, hurried: bool
) -> Shape:
    spec = start.spec
    chat_format, field = model.chat_format, tools.grammar_field(spec)
    chat, formatted = spec.HasField("chat"), field not in ("", "tools")
    forced = formatted or spec.chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if forced and spec.chat.continue_final_message:
        problem = "cannot be combined with structured output or a required call"
        raise invalid("continue_final_message", problem, Reason.UNSUPPORTED_PARAMETER)
    form, format_id = choose_format(start, model.chat_format)
    reading = reading_of(spec, prompt, resolved.seed, form, model)
    thinking = reading.thinking
    continues = model.continues_prompts and (not chat or spec.chat.continue_final_message)
    # The first word of a SentencePiece model's answer has a space before it, which is not sent.
    spaced = forced and not continues and model.tokenizer.drops_first_space
    guide, loosening = None, Counter[str]()
    if field:
        guides = model.guides_for(form)
        grammar, loosening = _enforceable_grammar(start, reading, model, guides, hurried)
        guide = guides.following(grammar, field)
        # The guide may have to allow a first space that is no part of the answer.
        if spaced := spaced and not guides.may_start_with_a_space(grammar):
            grammar = answer_grammar(spec, reading, loosening, spaced=True)
            guide = guides.following(grammar, field)
    if thinking and (budget := reasoning_budget(spec.chat, thinking)) is not None:
        guide = ReasoningBudget(budget, thinking, model.tokenizer, guide)

    markers = frozenset[str]()
    if field:
        markers = model.grammar_markers(form)
    elif thinking or reading.frame:
        markers = form.markers(model.tokenizer.control_pattern, with_calls=False)
    transcript = Transcript(
        model.tokenizer,
        resolved,
        # Decoding after the anchor keeps a first space, which the format's grammar has matched.
        model.tokenizer.anchor if formatted and not spaced else prompt if continues else (),
        end_texts=chat_format.stops if chat and not formatted else (),
        splitter=Splitter(*reading),
        markers=markers,
    )
    steps = [loosening[tools.parameters_field(index)] for index in range(len(spec.chat.tools))]
    return Shape(transcript, guide, steps if any(steps) else [], format_id)


def _enforceable_grammar(
    start: pb.Start, reading: Reading, model: TextModel, guides: Guides, hurried: bool
) -> tuple[Grammar, Counter[str]]:
    """A grammar that compiles, and for each tool's field, how often its schema was loosened."""
    spec, earlier = start.spec, start.resume.accepted.tool_loosening
    if not model.info.end_token_ids:
        problem = "needs a model that has an end token"
        raise invalid(tools.grammar_field(spec), problem, Reason.UNSUPPORTED_PARAMETER)
    loose = [
        tools.parameters_field(index)
        for index, tool in enumerate(spec.chat.tools)
        if not tool.strict
    ]
    given = zip(map(tools.parameters_field, range(len(spec.chat.tools))), earlier, strict=False)
    loosening = Counter({field: steps for field, steps in given if field in loose})
    seconds = _RESUMED_SECONDS if start.HasField("resume") else _COMPILE_SECONDS
    ended_trials = 0
    while True:
        grammar = answer_grammar(spec, reading, loosening)
        failed = guides.failed_parts(grammar, _HURRIED_SECONDS if hurried else seconds)
        if not failed:
            return grammar, loosening
        for field, verdict in failed.items():
            if hurried and verdict.timed_out:
                raise SlowGrammarError
            if field not in loose or loosening[field] >= _LOOSEST:
                problem = verdict.problem or f"it takes more than {seconds} s to compile"
                raise invalid(field, f"cannot be enforced: {problem}")
            loosening[field] += 1
            ended_trials += verdict.timed_out or verdict.crashed
        if ended_trials > 1:  # finding every slow tool could take minutes
            loosening = Counter(dict.fromkeys(loose, _LOOSEST))
