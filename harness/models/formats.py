"""Small chat templates, one for each way in which models write reasoning and calls."""

from typing import NamedTuple


class Format(NamedTuple):
    template: str
    controls: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()  # as a checkpoint's config would name them


_TOOLS = "{% if tools %}(tools){{ tools | tojson }}{% endif %}"
_ARGUMENTS = "{% for k, v in c.function.arguments.items() %}"
_RAW = "{{ v if v is string else v | tojson }}"


def chat(calls, thought=("<think>", "</think>"), text=("", ""), cue="", macros=""):
    """`calls` prints those of the message `m`. `thought` and `text` stand around those parts."""
    return (
        f"{macros}{_TOOLS}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}: "
        f"{{% if m.reasoning_content %}}{thought[0]}{{{{ m.reasoning_content }}}}{thought[1]}"
        "{% endif %}{% if m.role != 'assistant' %}{{ m.content }}"
        f"{{% elif m.content %}}{text[0]}{{{{ m.content }}}}{text[1]}{{% endif %}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant: {cue}{{% endif %}}"
    )


def each(call, separator=""):
    """NAME stands for the tool's name."""
    call = call.replace("NAME", "{{ c.function.name }}")
    last = f"{{{{ '' if loop.last else {separator!r} }}}}"
    return f"{{% for c in m.tool_calls %}}{call}{last}{{% endfor %}}"


JSON_CALL = each("<|call|>NAME<|with|>{{ c.function.arguments | tojson }}<|done|>")
JSON_CONTROLS = ("<|call|>", "<|with|>", "<|done|>")
_BARE = (
    "{% macro bare(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ bare(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ bare(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_CDATA = "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}"
# Like gpt-oss's, this prints only a first turn of instructions, and one call a turn.
_CHANNELS = (
    _TOOLS + "(effort {{ reasoning_effort or 'medium' }}){% for m in messages %}"
    "{% if m.role in ('system', 'developer') %}{{ m.content if loop.first }}"
    "{% elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.reasoning_content %}<|start|>assistant<|channel|>analysis<|message|>"
    "{{ m.reasoning_content }}<|end|>{% endif %}<|start|>assistant{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}<|call|>{% else %}<|channel|>final<|message|>"
    "{{ m.content }}<|return|>{% endif %}{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)

FORMATS = {
    "xml": Format(
        chat(
            each(
                f"<tool_call>\n<function=NAME>\n{_ARGUMENTS}<parameter={{{{ k }}}}>\n{_RAW}\n"
                "</parameter>\n{% endfor %}</function>\n</tool_call>",
                "\n",
            )
        )
    ),
    "xml that names types": Format(
        chat(
            "<|calls|>"
            + each(
                f'<use tool="NAME">{_ARGUMENTS}<arg id="{{{{ k }}}}" '
                f'text="{{{{ v is string }}}}">{_RAW}</arg>{{% endfor %}}</use>'
            ),
            thought=("<ponder>", "</ponder>"),
        ),
        ("<|calls|>",),
    ),
    "xml with CDATA": Format(
        chat(each(f"<run NAME>{_ARGUMENTS}<set {{{{ k }}}}>{_CDATA}</set>{{% endfor %}}</run>"))
    ),
    "python": Format(
        chat(
            "<|py|>["
            + each(
                f"NAME({_ARGUMENTS}{{{{ k }}}}={{{{ v | pprint }}}}"
                "{{ '' if loop.last else ', ' }}{% endfor %})",
                ", ",
            )
            + "]<|yp|>"
        ),
        ("<|py|>", "<|yp|>"),
    ),
    "bare keys": Format(
        chat(
            each("<|go>call:NAME{{ bare(c.function.arguments) }}<go|>"),
            thought=("<|channel>thought\n", "<channel|>"),
            macros=_BARE,
        ),
        ("<|go>", "<go|>", "<|q|>", "<|channel>", "<channel|>"),
    ),
    "json, and a frame around text": Format(
        chat(JSON_CALL, thought=("<|mull|>", "<|llum|>"), text=("<|say|>", "<|yas|>")),
        (*JSON_CONTROLS, "<|mull|>", "<|llum|>", "<|say|>", "<|yas|>"),
    ),
    "channels": Format(
        _CHANNELS,
        ("<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|constrain|>"),
        ("<|return|>", "<|call|>"),
    ),
}
