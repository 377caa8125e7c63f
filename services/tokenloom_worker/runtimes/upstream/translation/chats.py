"""A conversation, its tools and its reasoning options, as the upstream takes them."""

from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom.internal.rpc.transport import MAX_MESSAGES
from tokenloom.internal.thinking import SWITCH_FIELD, SWITCHED_ON
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import CAPABILITY_TOOLS
from tokenloom_worker.runtimes.upstream.discovery import Upstream
from tokenloom_worker.runtimes.upstream.engines import OLLAMA, Engine, Json
from tokenloom_worker.runtimes.upstream.errors import unsupported
from tokenloom_worker.runtimes.upstream.translation import images
from tokenloom_worker.runtimes.upstream.translation.sampling import extra
from tokenloom_worker.text.chat import tools
from tokenloom_worker.text.chat.turns import merge_system, to_turn
from tokenloom_worker.text.json_text import read_object

# A server may hand these to transformers as options, and would then run a caller's template.
_NOT_VARIABLES = {"chat_template", "tokenize"}


def chat_fields(chat: pb.Chat, upstream: Upstream) -> Json:
    if not 0 < (count := len(chat.messages)) <= MAX_MESSAGES:
        raise invalid("messages", f"must have 1 to {MAX_MESSAGES} entries, not {count}")
    body: Json = {"messages": _messages(chat, upstream.engine)}
    if chat.continue_final_message:
        if chat.messages[-1].role != "assistant":
            raise invalid("continue_final_message", "needs the last message to be the assistant's")
        if not upstream.continues_messages:
            raise unsupported("continue_final_message")
        body |= upstream.engine.continuing or {}
    return body | _tool_fields(chat, upstream) | _reasoning_fields(chat, upstream.engine)


def _messages(chat: pb.Chat, engine: Engine) -> list[Json]:
    turns = [_message(m, f"messages[{i}]", engine) for i, m in enumerate(chat.messages)]
    # Renaming "developer" must not open the chat with two system turns, which templates reject.
    opening = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    if opening > 1 and any(message.role == "developer" for message in chat.messages[:opening]):
        turns[:opening] = merge_system(turns[:opening])
    return turns if engine is OLLAMA else images.out_of_tool_turns(turns)


def _message(message: pb.ChatMessage, field: str, engine: Engine) -> Json:
    turn: Json = to_turn(message, field)
    turn["content"] = images.content_of(message, field)
    if reasoning := turn.pop("reasoning_content", ""):
        turn |= dict.fromkeys(engine.reasoning_keys, reasoning)
    for written, call in zip(turn.get("tool_calls", ()), message.tool_calls, strict=True):
        written["function"]["arguments"] = call.arguments or "{}"  # the arguments stay text
    # Few templates know the newer role, and some would print it untrained.
    return turn | ({"role": "system"} if message.role == "developer" else {})


def _tool_fields(chat: pb.Chat, upstream: Upstream) -> Json:
    tools.check_tools(chat)
    if not (offered := tools.definitions(chat)):
        return {}
    if CAPABILITY_TOOLS not in upstream.info.capabilities:
        raise unsupported("tools", "its chat template does not show them to the model")
    for definition, tool in zip(offered, chat.tools, strict=True):
        definition["function"] |= {"strict": True} if tool.strict else {}
    body: Json = {"tools": offered}
    if chat.HasField("parallel_tool_calls"):
        body["parallel_tool_calls"] = chat.parallel_tool_calls
    if chat.tool_name and not upstream.engine.takes_tool_name:
        only = [tool for tool in offered if tool["function"]["name"] == chat.tool_name]
        return {"tools": only, "tool_choice": "required", "parallel_tool_calls": False}
    if chat.tool_name:
        body["tool_choice"] = {"type": "function", "function": {"name": chat.tool_name}}
    elif chat.tool_choice == pb.TOOL_CHOICE_REQUIRED:
        body["tool_choice"] = "required"
    return body


def ignored_hints(chat: pb.Chat, engine: Engine) -> list[str]:
    """Those that the engine has no field for."""
    lost_budget = chat.HasField("reasoning_budget") and "reasoning_budget" not in engine.fields
    lost_switch = is_lost_switch(chat, engine) and chat.reasoning_effort in ("", "none")
    can_stop_thinking = engine.takes_effort_none or "chat_template_kwargs" in engine.fields
    lost = {
        SWITCH_FIELD: lost_switch,
        "reasoning_effort": chat.reasoning_effort == "none" and not can_stop_thinking,
        "reasoning_budget": lost_budget,
    }
    return list(filter(lost.get, lost))


def is_lost_switch(chat: pb.Chat, engine: Engine) -> bool:
    """Whether the engine has no field for the switch. An effort may still turn thinking on."""
    field = "chat_template_kwargs"
    variables = read_object(chat.chat_template_kwargs or "{}", field)
    return field not in engine.fields and variables == SWITCHED_ON


def _reasoning_fields(chat: pb.Chat, engine: Engine) -> Json:
    field, effort = "chat_template_kwargs", chat.reasoning_effort
    variables = read_object(chat.chat_template_kwargs or "{}", field)
    for name in variables.keys() & _NOT_VARIABLES:
        raise invalid(field, f"may not set {quoted(name)}")
    # Anthropic's callers say "none" by default, and servers refuse it for most models.
    left_out = not effort or (effort == "none" and not engine.takes_effort_none)
    body: Json = {} if left_out else {"reasoning_effort": effort}
    if effort and field in engine.fields:
        variables = {"enable_thinking": bool(body), "thinking": bool(body)} | body | variables
    if variables and not is_lost_switch(chat, engine):
        body |= extra(field, variables, engine)
    if chat.HasField("reasoning_budget") and "reasoning_budget" in engine.fields:
        body |= extra("reasoning_budget", chat.reasoning_budget, engine)
    return body
