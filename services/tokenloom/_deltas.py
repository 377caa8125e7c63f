"""Joins an answer's deltas into one."""

from tokenloom.v1.generate_pb2 import Delta


class JoinedDeltas:
    def __init__(self) -> None:
        self._lists = Delta()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._arguments: list[list[str]] = []

    def add(self, delta: Delta) -> None:
        self._lists.token_ids.extend(delta.token_ids)
        self._text.append(delta.text)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
        if delta.logprobs or delta.prompt_logprobs:
            self._lists.logprobs.extend(delta.logprobs)
            self._lists.prompt_logprobs.extend(delta.prompt_logprobs)
        for piece in delta.tool_calls:
            if piece.id:
                self._lists.tool_calls.append(piece)
                self._arguments.append([])
            self._arguments[-1].append(piece.arguments)

    def whole(self) -> Delta:
        whole = Delta(text="".join(self._text), reasoning="".join(self._reasoning))
        whole.MergeFrom(self._lists)
        for call, pieces in zip(whole.tool_calls, self._arguments, strict=True):
            call.arguments = "".join(pieces)
        return whole
