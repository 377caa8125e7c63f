"""Formats that a template cannot show, because their models write more than it prints."""

import re
from dataclasses import replace

from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.chat.templating.templates import Template, Turn, try_render
from tokenloom_worker.text.chat.tool_turns import one_call_a_turn, with_short_ids
from tokenloom_worker.text.formats.calls import CallFormat
from tokenloom_worker.text.formats.pieces import COUNT
from tokenloom_worker.text.formats.syntax import PYTHON, CallSyntax, Quoted

HERMES = CallFormat(
    name="hermes",
    trigger="<tool_call>",
    head=r'"\n{\"name\": \"NAME\", \"arguments\": "',
    close=r'"}\n</tool_call>"',
    between=r'"\n<tool_call>"',
    markers=("<tool_call>", "</tool_call>"),
    rendered=r'<tool_call>\s*\{"name": "f", "arguments": \{"x": 1\}\}',
)
LLAMA_3 = CallFormat(
    name="llama-3",
    trigger="",
    # Cut where JSON's own lexemes end, so that a schema's answer can start in the same way.
    head=r'"<|python_tag|>"? "{" "\"name\"" ": " "\"NAME\"" ", " "\"parameters\"" ": "',
    close='"}"',
    between=None,
    markers=("<|python_tag|>",),
    rendered=r'\{"name": "f", "parameters": \{"x": 1\}\}',
    reshape=one_call_a_turn,
)
MISTRAL = CallFormat(
    name="mistral",
    trigger="[TOOL_CALLS]",
    lead=r"/ ?\[/",
    head=r'"{\"name\": \"NAME\", \"arguments\": "',
    close=r'/(, "id": "[A-Za-z0-9]{9}")?\}/',
    between='", "',
    tail='"]"',
    markers=("[TOOL_CALLS]",),
    rendered=r'\[TOOL_CALLS\] ?\[\{"name": "f"',
    reshape=with_short_ids,
)
MISTRAL_ARGS = CallFormat(
    name="mistral, with [ARGS]",
    trigger="[TOOL_CALLS]",
    head=r'"NAME" /(\[CALL_ID\][A-Za-z0-9]{9})?\[ARGS\]/',
    between='"[TOOL_CALLS]"',
    head_pattern=re.compile(rf"\[TOOL_CALLS\]({tools.NAME})(?:\[CALL_ID\]\w+)?\[ARGS\](?=\{{)"),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    rendered=r'\[TOOL_CALLS\]f(\[CALL_ID\]\w+)?\[ARGS\]\{"x": 1\}',
    reshape=with_short_ids,
)

# gpt-oss names the recipient before or after the channel, and its template prints only the first.
_HARMONY_HEADER = (
    r"(?:<\|channel\|>(?:commentary|analysis))? ?(?:<\|constrain\|> ?)?(?:json|code)?<\|message\|>"
)
HARMONY = CallFormat(
    name="harmony",
    trigger="<|channel|>commentary to=functions.",
    other_triggers=("<|channel|>analysis to=functions.",),
    first_triggers=("to=functions.",),
    head=f'"NAME" /{_HARMONY_HEADER}/',
    between=None,
    tail='"<|call|>"?',
    head_pattern=re.compile(rf"to=functions\.({tools.NAME}){_HARMONY_HEADER}(?=\{{)"),
    markers=("<|channel|>", "<|constrain|>", "<|message|>", "<|call|>"),
    syntax=CallSyntax(
        opening="<|channel|>commentary to=functions.",
        after_name=" <|constrain|>json<|message|>",
        between=None,
        closing="<|call|>",
    ),
)
HARMONY_REASONING = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
HARMONY_TEXT_OPENS = (
    "<|channel|>final<|message|>",
    "<|channel|>final <|constrain|>json<|message|>",
    "<|channel|>commentary<|message|>",  # a remark before a call
)
HARMONY_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}

# Granite 3.3's prompt asks for these tags around the text, and its template never prints them.
RESPONSE_TAGS = "<response>", "</response>"

# For templates that list the tools and print no calls. The first tag tells which syntax applies.
_JSON_LIST = CallSyntax(
    opening='[{"name": "', after_name='", "arguments": ', between='}, {"name": "', closing="}]"
)
UNPRINTED = (
    CallSyntax(  # LFM2
        opening="<|tool_call_start|>[",
        after_name="(",
        arguments=Quoted(assign="=", end=")", notation=PYTHON),
        between=", ",
        closing="]<|tool_call_end|>",
    ),
    CallSyntax(  # Kimi K2
        opening="<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        after_name=f":{COUNT}<|tool_call_argument_begin|>",
        between="<|tool_call_end|><|tool_call_begin|>functions.",
        closing="<|tool_call_end|><|tool_calls_section_end|>",
    ),
    replace(_JSON_LIST, opening="<|tool_call|>" + _JSON_LIST.opening),  # Granite 3
)


def native_format(template: Template, with_tools: bool) -> CallFormat | None:
    """Which of the four common formats the template prints tools, calls and results in, if any."""
    schema = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number"}}}
    function = {"name": "f", "description": "Its purpose", "parameters": schema}
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    turns: list[Turn] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Its result", "tool_call_id": call["id"]},
    ]
    variables = {"tools": [{"type": "function", "function": function}]} if with_tools else {}
    text = try_render(template, turns, cue=True, **variables)
    if "Its result" not in text or (with_tools and "Its purpose" not in text):
        return None
    known = (HERMES, MISTRAL, MISTRAL_ARGS, LLAMA_3)
    return next((form for form in known if re.search(form.rendered, text)), None)
