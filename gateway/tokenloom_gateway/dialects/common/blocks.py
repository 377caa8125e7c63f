"""An answer as blocks that open, grow and close, which is how Responses and Messages see it."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenloom import AsyncGeneration
from tokenloom.v1.generate_pb2 import Delta, Logprob, ToolCall
from tokenloom_gateway.limits.answers import PackedDeltas, ReplyBudget

Kind = Literal["reasoning", "text", "call"]

_NO_CALL = ToolCall()


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall  # a call's id and name
    tokens: PackedDeltas  # for their logprobs
    encoded: bytearray = field(default_factory=bytearray)
    cut_short: bool = False  # by max_tokens

    @property
    def content(self) -> str:
        return self.encoded.decode()


class Step(NamedTuple):
    action: Literal["open", "grow", "close"]
    block: Block
    piece: str = ""
    logprobs: tuple[Logprob, ...] = ()


async def steps(
    generation: AsyncGeneration,
    with_reasoning: bool = True,
    budget: ReplyBudget | None = None,
    keeps: bool = True,
) -> AsyncIterator[Step]:
    """Without `keeps`, blocks stay empty, and only the steps have their pieces."""
    block: Block | None = None
    held: list[Logprob] = []  # of tokens whose text has not been released yet
    async for delta in generation:
        if delta.logprobs:  # walking even an empty field costs an IndexError
            held += delta.logprobs
        for kind, call, piece in _pieces(delta):
            if kind == "reasoning" and not with_reasoning:
                continue
            if block is None or block.kind != kind or call.id:
                if block:
                    yield Step("close", block)
                    held = held[-1:]  # the earlier tokens spelt the marker between the blocks
                block = Block(block.index + 1 if block else 0, kind, call, PackedDeltas(budget))
                yield Step("open", block)
            if piece:
                if keeps:
                    block.encoded += piece.encode()
                    if budget:
                        budget.spend(len(piece))
                    if held and kind == "text":
                        block.tokens.add(Delta(logprobs=held))
                yield Step("grow", block, piece, tuple(held))
                held = []
    if block:
        block.cut_short = (await generation.result()).finish_reason == "length"
        yield Step("close", block)


def _pieces(delta: Delta) -> Iterator[tuple[Kind, ToolCall, str]]:
    if delta.reasoning:
        yield "reasoning", _NO_CALL, delta.reasoning
    if delta.text:
        yield "text", _NO_CALL, delta.text
    for call in delta.tool_calls or ():
        yield "call", call, call.arguments
