"""A request for each streaming route, and for each thing that shapes events. None has a seed."""

import string

from harness.models.vocabulary import byte_ids
from harness.tools import TOOLS, call, saying

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]

# Random bytes are seldom whole characters, and would give few events.
LETTERS = {"logit_bias": dict.fromkeys(byte_ids(string.ascii_letters), 100)}

_SHORT = {"max_tokens": 8} | LETTERS
_CALLING = saying(f"<think>\nHm.\n</think>\n\n🦊\n\n{call(sku=7)}")
_FUNCTION = TOOLS[0]["function"]
_SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
_RESPONSE = {"input": _CALLING, "tools": [{"type": "function", **_FUNCTION}]}
_TGI = {"inputs": "Hi", "parameters": {"max_new_tokens": 8, "do_sample": True, "details": True}}

REQUESTS = {
    "chat": (CHAT, {"messages": HI, "stream_options": {"include_usage": True}} | _SHORT),
    "choices": (CHAT, {"messages": HI, "n": 3, "logprobs": True, "top_logprobs": 2} | _SHORT),
    "tools": (CHAT, {"messages": _CALLING, "tools": TOOLS}),
    "format": (
        CHAT,
        {
            "messages": HI,
            "reasoning_effort": "none",
            "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
        },
    ),
    "prompts": ("/v1/completions", {"prompt": ["Hi", "Ho"], "n": 2, "max_tokens": 3} | LETTERS),
    "echo": ("/v1/completions", {"prompt": "#" * 300, "echo": True, "logprobs": 1} | _SHORT),
    "fastchat": (f"/api{CHAT}", {"messages": HI} | _SHORT),
    "messages": (
        "/v1/messages",
        {
            "messages": _CALLING,
            "max_tokens": 2000,
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "tools": [{"name": _FUNCTION["name"], "input_schema": _FUNCTION["parameters"]}],
        },
    ),
    "responses": ("/v1/responses", _RESPONSE),
    "background": ("/v1/responses", {"input": saying("Hi."), "background": True}),
    "tgi": ("/generate_stream", _TGI),
    "tgi-root": ("/", _TGI),
}
