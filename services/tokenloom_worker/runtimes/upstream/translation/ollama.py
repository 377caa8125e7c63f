"""Ollama's own API, to and from OpenAI's form.

Its /v1 cuts a long input in silence, and puts a completion's prompt into the chat template. Only
its own routes can be told not to.
"""

from typing import Any

from pydantic import Field
from pydantic_core import from_json

from tokenloom_worker.runtimes.upstream.engines import Json
from tokenloom_worker.runtimes.upstream.translation import images, replies
from tokenloom_worker.runtimes.upstream.translation.replies import Count, Reply

_OPTIONS = ("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty")
_V1_DEFAULTS = {"temperature": 1, "top_p": 1}  # as in a direct call to its /v1


class _Message(Reply):
    content: str = ""
    thinking: str = ""
    tool_calls: list[replies.CallPiece] = Field(default_factory=list)


class Line(Reply):
    """One line of a streamed answer."""

    message: _Message = Field(default_factory=_Message)
    response: str = ""
    logprobs: list[replies.TokenScore] = Field(default_factory=list)
    done: bool = False
    done_reason: str = "stop"
    prompt_eval_count: Count = 0
    eval_count: Count = 0
    error: Any = None

    def chunk(self) -> replies.Chunk:
        said = self.message
        choice = replies.Choice(
            text=self.response,
            delta=replies.Message(
                content=said.content, reasoning=said.thinking, tool_calls=said.tool_calls
            ),
            logprobs=replies.Logprobs(content=self.logprobs),
            finish_reason=self.done_reason if self.done else "",
        )
        usage = replies.Usage(
            prompt_tokens=self.prompt_eval_count, completion_tokens=self.eval_count
        )
        return replies.Chunk(choices=[choice], usage=usage, error=self.error)


class Embedded(Reply):
    embeddings: list[list[float]]
    prompt_eval_count: Count = 0

    def vectors(self) -> replies.Vectors:
        data = [replies.Vector(index=i, embedding=v) for i, v in enumerate(self.embeddings)]
        return replies.Vectors(data=data, usage=replies.Usage(prompt_tokens=self.prompt_eval_count))


def own_request(body: Json) -> tuple[str, Json]:
    """The route and the body for a chat or a completion."""
    options = _V1_DEFAULTS | {name: body[name] for name in _OPTIONS if name in body}
    if "max_tokens" in body:
        options["num_predict"] = body["max_tokens"]
    own = {"model": body["model"], "options": options, "truncate": False, "shift": False}
    if "logprobs" in body:
        own |= {"logprobs": True, "top_logprobs": body.get("top_logprobs", body["logprobs"])}
    if "prompt" in body:
        return "../api/generate", own | {"prompt": body["prompt"], "raw": True, "think": False}
    own["messages"] = _messages(body["messages"])
    if "tools" in body:
        own["tools"] = body["tools"]
    if effort := body.get("reasoning_effort"):
        own["think"] = effort != "none" and effort
    if wanted := body.get("response_format"):
        own["format"] = wanted["json_schema"]["schema"] if "json_schema" in wanted else "json"
    return "../api/chat", own


def _messages(turns: list[Json]) -> list[Json]:
    messages: list[Json] = []
    called: dict[str | None, str] = {}  # names by id
    for turn in turns:
        calls = turn.get("tool_calls", ())
        called |= {call["id"]: call["function"]["name"] for call in calls}
        answered = turn.get("tool_call_id")
        optional = {
            "thinking": turn.get("reasoning"),
            "tool_calls": [_call(call) for call in calls],
            "tool_call_id": answered,
            "tool_name": turn["role"] == "tool" and turn.get("name", called.get(answered)),
        }
        if isinstance(content := turn["content"], list):  # Ollama keeps no places for images
            optional["images"] = [url.partition(",")[2] for url in images.urls_in(content)]
            content = images.text_in(content)
        message = {"role": turn["role"], "content": content}
        messages.append(message | {key: value for key, value in optional.items() if value})
    return messages


def _call(call: Json) -> Json:
    function = call["function"]
    try:
        arguments = from_json(function["arguments"], allow_inf_nan=False)
    except ValueError:  # Ollama refuses this, in its own words
        arguments = function["arguments"]
    return {"id": call["id"], "function": function | {"arguments": arguments}}
