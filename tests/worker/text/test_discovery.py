"""What is found in a template, what is said about it, and the models that need more than that."""

import logging

import pytest

from harness.models import vocabulary
from harness.models.formats import FORMATS, JSON_CALL, JSON_CONTROLS, chat, each
from harness.text_only import RefusedError, parts_of, prompt_of, start_of, text_model, written_by
from harness.tools import saying
from tokenloom import TokenloomError
from tokenloom_worker.runtimes.pipeline.prepare import prepare

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "add", "parameters": {"properties": {"n": {"type": "integer"}}}}]
CALL = {"id": "1", "name": "add", "arguments": {"n": 2}}
CALLED = [*HI, {"role": "assistant", "content": "Adding.", "tool_calls": [CALL]}]
CALLED += [{"role": "tool", "content": "four", "tool_call_id": "1"}]
PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content }}</s>{% endfor %}(assistant)"
ANALYSIS = "<|channel|>analysis<|message|>Let me add.<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def channels():
    return text_model(*FORMATS["channels"])


def parts(model, text, **options):
    return parts_of(written_by(model, text, HI, **options))


def finding(model, check):
    [found] = (one for one in model.chat_format.findings if one.check == check)
    return found


def test_channels_may_name_the_recipient_last_and_remark_before_a_call(channels):
    remark = "<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"n":2}<|call|>'

    answer = parts(channels, ANALYSIS + remark + call, tools=TOOLS)

    assert answer == ("Let me add.", "Adding.", [("add", {"n": 2})])


def test_calls_that_become_turns_do_not_repeat_their_reasoning(channels):
    def prompt(count):
        calls = [CALL | {"id": str(number)} for number in range(count)]
        turn = {"role": "assistant", "reasoning": "Let me add.", "tool_calls": calls}
        return prompt_of(channels, [*HI, turn], tools=TOOLS)

    assert (prompt(3).count("Let me add."), prompt(3).count("to=functions.add")) == (1, 3)
    with pytest.raises(TokenloomError, match="8192 turns"):
        prompt(9000)


def test_the_switch_brings_a_level_where_the_template_needs_one():
    model = text_model(PLAIN + "<think>{{ '</think>' if reasoning_effort != 'high' }}", [])

    assert prompt_of(model).endswith("</think>")
    assert prompt_of(model, chat_template_kwargs={"enable_thinking": True}).endswith("<think>")


def test_the_name_of_a_role_is_not_taken_for_a_marker():
    turns = "{% for m in messages %}{% if m.thinking %}<s>think\n{{ m.thinking }}</s>{% endif %}"
    turns += "<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    model = text_model(turns + "{{ '<s>assistant\n' if add_generation_prompt }}", [])

    assert parts(model, "think twice") == ("", "think twice", [])


@pytest.mark.parametrize(("effort", "level"), [("high", "high"), ("max", "high"), ("none", "low")])
def test_an_effort_becomes_the_nearest_level(channels, effort, level):
    assert f"(effort {level})" in prompt_of(channels, reasoning_effort=effort)


def test_no_effort_closes_a_block_that_the_model_opens_itself(channels):
    text = ANALYSIS + "<|channel|>final<|message|>four"

    with pytest.raises(RefusedError):
        parts(channels, text, reasoning_effort="none")
    empty = text.replace("Let me add.", "")
    assert parts(channels, empty, reasoning_effort="none") == ("", "four", [])


def test_no_instruction_is_lost_to_a_template_that_prints_only_the_first(channels):
    first, second = {"role": "system", "content": "One"}, {"role": "developer", "content": "Two"}

    assert "One\n\nTwo" in prompt_of(channels, [first, second, *HI])


def test_a_level_that_the_template_rejects_is_left_out_and_named():
    check = "{{ raise_exception('no') if reasoning_effort and reasoning_effort != 'low' }}"
    model = text_model(check + chat("", cue="{{ '<think>' if enable_thinking }}"))

    assert prompt_of(model, reasoning_effort="high").endswith("<think>")
    for effort, ignored in (("high", ["reasoning_effort"]), ("low", [])):
        assert prepare(start_of(HI, reasoning_effort=effort), model).accepted.ignored == ignored


def test_a_template_that_opens_a_block_and_never_closes_one():
    model = text_model(PLAIN + "<think>")

    assert not prepare(start_of(HI, reasoning_effort="high"), model).accepted.ignored
    assert parts(model, "Hm</think>four", reasoning_effort="high") == ("Hm", "four", [])


def test_response_tags_go_only_after_reasoning():
    model = text_model("{{ 'Use <think></think>, <response></response>' if thinking }}" + PLAIN)
    tagged = "<response>four</response>"

    assert parts(model, f"<think>Hm</think>{tagged}") == ("Hm", "four", [])
    assert parts(model, tagged) == ("", tagged, [])


RESPONSE_TEMPLATE = {
    "start_anchor": "(assistant)",
    "fields": {
        "thinking": {"open": "<idea>", "close": "</idea>"},
        "content": {"open": "<reply>", "close": "</reply>"},
        "tool_calls": {
            "open_pattern": r"\s*<act=(?P<name>\w+)>",
            "close": "</act>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<in=(?P<key>\w+)>(?P<value>.*?)</in>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def test_a_response_template_tells_what_the_chat_template_cannot():
    model = text_model(PLAIN, response_template=RESPONSE_TEMPLATE)
    text = "<idea>Hm</idea><reply>So.</reply><act=add><in=n>2</in></act>"

    assert parts(model, text, tools=TOOLS) == ("Hm", "So.", [("add", {"n": 2})])
    assert "Adding.<act=add><in=n>2</in></act>" in prompt_of(model, CALLED, tools=TOOLS)
    assert "tokenloom's own instructions" in finding(model, "tools").message


@pytest.mark.parametrize(
    "spec", ["text", {"fields": {}}, {"start_anchor": "a", "fields": {"content": {"open": 7}}}]
)
def test_a_broken_response_template_is_a_warning(spec):
    model = text_model(FORMATS["xml"].template, response_template=spec)

    assert finding(model, "template").status == "warning"
    assert "model's own format" in finding(model, "tools").message


@pytest.mark.parametrize(
    ("template", "status", "why"),
    [
        (PLAIN, "ok", "the chat template has no tools"),
        (chat(each("NAME!{{ c.function.arguments.values() | join }}")), "warning", "not underst"),
    ],
)
def test_a_fallback_is_told(template, status, why):
    model = text_model(template)

    told = finding(model, "tools")

    assert told.status == status and "tokenloom's own instructions" in told.message
    assert why in told.message and "You can use" in prompt_of(model, tools=TOOLS)


def test_tools_that_the_template_fails_on_are_told_of_once(caplog):
    check = "{{ raise_exception('no') if tools and tools[0].function.name == 'add' }}"
    model = text_model(check + FORMATS["xml"].template)

    with caplog.at_level(logging.WARNING):
        prompts = [prompt_of(model, tools=TOOLS) for _ in range(2)]

    assert "You can use" in prompts[0] and "<function=tool_name>" in prompts[0]
    assert caplog.text.count("tokenloom's own instructions") == 1


def test_a_template_that_lists_tools_and_prints_no_calls():
    model = text_model("{{ tools | tojson }}" + PLAIN, ["<|tool_call_start|>", "<|tool_call_end|>"])
    call = "<|tool_call_start|>[add(n=2)]<|tool_call_end|>"

    prompt = prompt_of(model, CALLED, tools=TOOLS)

    assert parts(model, call, tools=TOOLS) == ("", "", [("add", {"n": 2})])
    assert f"{call}</s>(tool)four" in prompt and "You can use" not in prompt


def test_a_template_that_prints_calls_only_beside_none():
    calls = f"{{% if m.content is none %}}{JSON_CALL}{{% endif %}}"

    prompt = prompt_of(text_model(chat(calls), JSON_CONTROLS), CALLED, tools=TOOLS)

    assert "Adding." in prompt and '<|call|>add<|with|>{"n": 2}<|done|>' in prompt


def test_an_answer_without_tools_can_still_move_to_an_older_release():
    model = text_model(chat(JSON_CALL), JSON_CONTROLS)
    start = start_of(HI, json_schema={"type": "string"})

    assert not prepare(start, model).accepted.parameters.answer_format
    with pytest.raises(RefusedError):  # nor would that release allow this token
        written_by(model, '"<|call|>"', HI, json_schema={"type": "string"})


@pytest.mark.parametrize("system", ["{{ m.content }}", "{{ m.content[0].text }}"])
def test_a_template_for_images_gets_text_as_one_part(system):
    loop = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    turn = f"{{% if m.role == 'system' %}}{system}{{% else %}}{loop}{{% endif %}}"
    model = text_model(PLAIN.replace("{{ m.content }}", turn))
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]

    prompt = prompt_of(model, [*messages, *HI])

    assert prompt == "(system)s</s>(user)u</s>(assistant)a</s>(user)Hi</s>(assistant)"


def test_a_control_token_that_is_left_out_is_logged(mesh):
    ids = [*vocabulary.byte_ids("a"), vocabulary.ID["<|im_start|>"], *vocabulary.byte_ids("b")]

    assert mesh.client.chat(saying(ids)).result().text == "ab"
    assert mesh.worker.logged(r"left control tokens out of the answer.*<\|im_start\|>", 30)
