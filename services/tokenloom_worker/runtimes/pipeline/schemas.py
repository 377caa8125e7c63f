"""Shapes an answer whose schemas do not compile as they were written."""

import json
from copy import deepcopy

from tokenloom import TokenloomError
from tokenloom.internal.rpc.failures import is_unenforceable
from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.runtimes.pipeline.answer import Shape, SlowGrammarError, shape_answer
from tokenloom_worker.runtimes.pipeline.text_model import TextModel
from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.grammar import schemas
from tokenloom_worker.text.json_text import read_object

# Processor time for trying a schema's keywords one by one. A replica must get at least as far.
_TRIAL_SECONDS, _HURRIED_SECONDS, _RESUMED_SECONDS = 1, 0.1, 30


def shape_leniently(
    start: pb.Start, prompt: list[int], resolved: pb.Parameters, model: TextModel, hurried: bool
) -> tuple[Shape, list[str]]:
    """Also names the parts of schemas that the answer may break, for Accepted.ignored.

    A schema that compiles is never rewritten, so that every release enforces it alike.
    """
    skipped: list[str] = []
    try:
        shape = shape_answer(start, prompt, resolved, model, hurried)
    except TokenloomError as error:
        if not is_unenforceable(error):
            raise
        rewritten = deepcopy(start)
        _simplify_strict_tools(rewritten.spec.chat)
        skipped = _rewrite_format(rewritten, model, hurried)
        if rewritten.spec == start.spec:
            raise
        shape = shape_answer(rewritten, prompt, resolved, model, hurried)
    return shape, skipped + _skipped_in_tools(start.spec.chat, shape.tool_loosening)


def _simplify_strict_tools(chat: pb.Chat) -> None:
    for index, tool in enumerate(chat.tools):
        if tool.strict:
            schemas.simplify(schema := tools.parameters_of(tool, index))
            if schema != tools.parameters_of(tool, index):
                tool.parameters = _compact(schema)


def _rewrite_format(start: pb.Start, model: TextModel, hurried: bool) -> list[str]:
    output_format = start.spec.output_format
    if not output_format.HasField("json_schema"):
        return []
    seconds_left: float = _RESUMED_SECONDS if start.HasField("resume") else _TRIAL_SECONDS
    seconds_left = _HURRIED_SECONDS if hurried else seconds_left

    def trial(schema: schemas.Schema) -> str:
        nonlocal seconds_left
        verdict = model.guides.judge_schema(schema, seconds_left)
        seconds_left -= verdict.seconds
        if verdict.timed_out and hurried:
            raise SlowGrammarError
        return verdict.problem

    given = read_object(output_format.json_schema, "json_schema")
    schemas.simplify(schema := deepcopy(given))
    skipped = schemas.loosen(schema, trial) if start.lenient_schema else []
    if schema != given:
        output_format.json_schema = _compact(schema)
    return [f"json_schema.{keyword}" for keyword in skipped]


def _skipped_in_tools(chat: pb.Chat, loosening: list[int]) -> list[str]:
    """Only a required call is held to a schema that is not strict."""
    if chat.tool_choice != pb.TOOL_CHOICE_REQUIRED:
        return []
    names = []
    for index, tool in enumerate(chat.tools):
        field = tools.parameters_field(index)
        if tool.strict or chat.tool_name not in ("", tool.name):
            continue
        if loosening and loosening[index]:
            names.append(field)
            continue
        schemas.simplify(schema := tools.parameters_of(tool, index))
        names += (f"{field}.{keyword}" for keyword in schemas.loosen(schema))
    return names


def _compact(schema: schemas.Schema) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
