"""An answer's text and its end, as a pure function of its tokens and parameters.

That is what makes resuming exact: replaying the delivered tokens restores every held-back byte.
"""

from collections.abc import Collection, Sequence

from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.text.detokenizer import Detokenizer
from tokenloom_worker.text.stops import StopFinder
from tokenloom_worker.text.tokenizer import Tokenizer


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        parameters: pb.Parameters,
        continues: Sequence[int],
        end_texts: Sequence[str] = (),
    ) -> None:
        """`continues` is the prompt if the answer is its continuation, and empty for a chat.

        `end_texts` stand in for an end token, in chat formats that have none.
        """
        self._end_texts = end_texts
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._detokenizer = Detokenizer(tokenizer, continues)
        self._stops = StopFinder()
        self.parameters = parameters
        self.tokens = 0
        self.finished: pb.Finished | None = None

    def push(self, token_id: int) -> str:
        """The text that this token releases."""
        parameters = self.parameters
        self.tokens += 1
        reason = self._reason_to_end(token_id)
        ending_token = reason in (pb.FINISH_REASON_END_TOKEN, pb.FINISH_REASON_STOP_TOKEN)
        kept_stop = reason == pb.FINISH_REASON_STOP_TOKEN and parameters.include_stop_text
        text = self._detokenizer.push(token_id) if kept_stop or not ending_token else ""
        # A control token has no text, unless it is the very stop that the caller named.
        control = self._tokenizer.control_tokens.get(token_id, "")
        may_stop = self.tokens >= parameters.min_tokens
        named = may_stop and not ending_token and control in parameters.stop
        if reason or named:
            text += self._detokenizer.flush()
        if kept_stop or named:
            text += control

        stops = [*parameters.stop, *(() if parameters.ignore_eos else self._end_texts)]
        text, stop = self._stops.push(text, stops, may_stop)
        if stop is not None and stop not in parameters.stop:
            self.finished = pb.Finished(reason=pb.FINISH_REASON_END_TOKEN)
            return text
        if stop is not None:
            self.finished = pb.Finished(reason=pb.FINISH_REASON_STOP_STRING, stop=stop)
            return text + stop if parameters.include_stop_text else text
        if reason:
            self.finished = pb.Finished(reason=reason)
            return text + self._stops.flush()
        return text

    def _reason_to_end(self, token_id: int) -> "pb.FinishReason.ValueType | None":
        if token_id in self.parameters.stop_token_ids:
            return pb.FINISH_REASON_STOP_TOKEN
        if token_id in self._end_ids and not self.parameters.ignore_eos:
            return pb.FINISH_REASON_END_TOKEN
        if self.tokens >= self.parameters.max_tokens:
            return pb.FINISH_REASON_LENGTH
        return None
