"""The turns of a chat completion's conversation."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from tokenloom.internal.rpc.transport import MAX_MESSAGES
from tokenloom_gateway.dialects.common.images.content import Content, for_turn
from tokenloom_gateway.dialects.common.requests.fields import FIRST_ERROR, Json, also


class FunctionCall(BaseModel):
    name: str
    arguments: Json | str | None = None


class PastToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class Message(BaseModel):
    role: str
    content: Content | None = Field(None, description="Only the assistant's may be absent.")
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[PastToolCall], FIRST_ERROR] | None = None
    reasoning: str | None = also("reasoning_content", "reasoning")
    refusal: str | None = Field(None, description="What the assistant said, if it has no content.")

    @model_validator(mode="before")
    @classmethod
    def _check_turn(cls, turn: Any) -> Any:
        if not isinstance(turn, dict):
            raise ValueError("must be an object with a role and content")
        for name in ("function_call", "audio", "images"):
            if turn.get(name):
                raise ValueError(f"has {name}, which is not supported")
        return turn

    def turn(self) -> Json:
        turn = self.model_dump(exclude_none=True, exclude={"content", "refusal"})
        return turn | {"content": for_turn(self.content) or self.refusal or ""}


Messages = Annotated[list[Message], Field(fail_fast=True, max_length=MAX_MESSAGES)]
