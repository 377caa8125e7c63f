"""Streams a chat for the text-generation package, which is older than TGI's own chat stream.

The package demands a role and tool_calls in every delta, and fails on [DONE].
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from tokenloom.v1.generate_pb2 import Delta
from tokenloom_gateway.dialects.common.dialect import Reply
from tokenloom_gateway.dialects.common.requests.fields import Json
from tokenloom_gateway.dialects.openai.completions import DONE, ChatReply

# The package sends all of these, null or not, and no other client does.
_PACKAGE_FIELDS = frozenset(
    """
    frequency_penalty logit_bias logprobs max_tokens messages model n presence_penalty
    repetition_penalty seed stream temperature tool_choice tools top_logprobs top_p
    """.split()  # noqa: SIM905
)


def adapt_chat_stream(reply: Reply, body: bytes, given_fields: frozenset[str]) -> Reply:
    from_package = body.startswith(b'{"model": "tgi"') and given_fields == _PACKAGE_FIELDS
    if from_package and isinstance(reply, ChatReply):
        return _PackageReply(reply.choices, reply.body, reply.state)
    return reply


class _PackageReply(ChatReply):
    async def events(self) -> AsyncGenerator[bytes]:
        async with aclosing(super().events()) as events:
            async for event in events:
                if event != DONE:
                    yield event

    def _opening(self, index: int) -> None:
        return None

    def _piece(self, index: int, delta: Delta) -> Json:
        piece = super()._piece(index, delta)
        whole = {"role": "assistant", "content": "", **piece["delta"]}
        call = None
        # The package takes one call in a chunk. No token both ends a call and names the next.
        if delta.tool_calls:
            first = delta.tool_calls[0]
            function = {"name": first.name or None, "arguments": first.arguments}
            call = {"index": first.index, "id": first.id, "type": "function", "function": function}
        return piece | {"delta": whole | {"tool_calls": call}}
