"""Decides, from a request and its prompt, how the answer is guided and how it is read."""

from array import array

from tokenloom._rpc.failures import invalid
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.engine.sequence import Guide
from tokenloom_worker.serving.served_model import ServedModel
from tokenloom_worker.text import tools
from tokenloom_worker.text.grammar import answer_grammar
from tokenloom_worker.text.guides import ReasoningBudget
from tokenloom_worker.text.splitter import Calling, Splitter, Thinking
from tokenloom_worker.text.transcript import Transcript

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
    guide = _grammar_guide(spec, thinking, calling, model) if field else None
    if thinking and spec.chat.HasField("reasoning_budget"):
        guide = ReasoningBudget(spec.chat.reasoning_budget, thinking, model.tokenizer, guide)

    continues = model.continues_prompts and (not chat or spec.chat.continue_final_message)
    transcript = Transcript(
        model.tokenizer,
        frozenset(model.info.end_token_ids),
        resolved,
        # With nothing before it, a first space is dropped, although the grammar has counted it.
        model.tokenizer.anchor if formatted else prompt if continues else (),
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
    tools.check_tools(spec.chat)  # a resume has not been through the template
    form = model.check_generates().call_format
    names = [spec.chat.tool_name] if spec.chat.tool_name else [tool.name for tool in offered]
    key = b"%d %d %b" % (seed, spec.choice_index, array("i", prompt).tobytes())
    return Calling(form, names, after_text=bool(form.trigger) and not forced, key=key)


def _grammar_guide(
    spec: pb.GenerationSpec, thinking: Thinking | None, calling: Calling | None, model: ServedModel
) -> Guide:
    field = grammar_field(spec)
    if not model.info.end_token_ids:
        raise invalid(field, "needs a model that has an end token", "unsupported_parameter")
    return model.guides.following(answer_grammar(spec, thinking, calling), field)
