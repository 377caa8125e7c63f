"""An answer's text and finish reason, as a pure function of its tokens and parameters.

That is what makes resuming exact: replaying the delivered tokens restores every held-back byte.
"""

from collections.abc import Collection, Sequence

from tokenloom.v1 import generate_pb2 as pb
from tokenloom_worker.engine.ending import Ending
from tokenloom_worker.text.decode.detokenizer import Detokenizer
from tokenloom_worker.text.decode.splitter import Splitter
from tokenloom_worker.text.decode.stops import StopFinder
from tokenloom_worker.text.tokenizer import Tokenizer


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer,
        parameters: pb.Parameters,
        continues: Sequence[int] = (),
        *,
        end_texts: Sequence[str] = (),
        splitter: Splitter | None = None,
        markers: Collection[str] = (),
    ) -> None:
        """`continues` is the prompt, if the answer is its continuation.

        `end_texts` stand in for an end token, in chat formats that have none. `markers` are the
        control tokens that are spelt out, for the splitter or a grammar.
        """
        self._tokenizer = tokenizer
        self._end_texts = end_texts
        self._detokenizer = Detokenizer(tokenizer, continues, markers)
        self._markers = markers
        self._splitter = splitter or Splitter(None, None)
        self._stops = StopFinder()
        self.parameters = parameters
        self.tokens = 0
        self.reasoning_tokens = 0
        self.blank = True  # the answer has had nothing but white space
        self.dropped_controls: set[int] = set()  # tokens that have no text, and ended nothing
        self.finished: pb.Finished | None = None

    def push(self, token_id: int, ending: Ending | None) -> pb.Delta:
        """The delta of this token, with any text that it releases. `ending` is from `ending_at`."""
        delta = self._release(token_id, ending)
        if self.blank:
            said = delta.text.removesuffix(self.finished.stop) if self.finished else delta.text
            self.blank = not (said.strip() or delta.reasoning or delta.tool_calls)
        return delta

    def _release(self, token_id: int, ending: Ending | None) -> pb.Delta:
        self.tokens += 1
        reason, splitter = ending and self._reason_for(ending, token_id), self._splitter
        may_stop = self.tokens >= self.parameters.min_tokens
        delta, was_reasoning = pb.Delta(token_ids=[token_id]), splitter.in_reasoning
        splitter.push(self._decode(token_id, reason, may_stop), delta, last=bool(reason))
        self.reasoning_tokens += was_reasoning or splitter.in_reasoning

        parameters = self.parameters
        stops = [*parameters.stop, *(() if parameters.ignore_eos else self._end_texts)]
        keep = parameters.include_stop_text and not self._end_texts
        delta.text, stop = self._stops.push(delta.text, stops, may_stop, keep)
        if stop is not None:
            delta.ClearField("tool_calls")
            if stop in parameters.stop:
                self.finished = pb.Finished(reason=pb.FINISH_REASON_STOP_STRING, stop=stop)
                delta.text += stop if parameters.include_stop_text and not keep else ""
            else:
                self.finished = pb.Finished(reason=pb.FINISH_REASON_END_TOKEN)
            return delta
        if reason or splitter.in_calls:
            delta.text += self._stops.flush()
        if reason:
            called = splitter.calls and reason == pb.FINISH_REASON_END_TOKEN
            self.finished = pb.Finished(reason=pb.FINISH_REASON_TOOL_CALLS if called else reason)
        return delta

    def _decode(self, token_id: int, reason: int | None, may_stop: bool) -> str:
        parameters = self.parameters
        ending_token = reason in (pb.FINISH_REASON_END_TOKEN, pb.FINISH_REASON_STOP_TOKEN)
        kept_stop = reason == pb.FINISH_REASON_STOP_TOKEN and parameters.include_stop_text
        text = self._detokenizer.push(token_id) if kept_stop or not ending_token else ""
        # A control token has no text, unless it is the very stop that the caller named.
        control = self._tokenizer.control_tokens.get(token_id, "")
        named = may_stop and not ending_token and control in parameters.stop
        if reason or named:
            text += self._detokenizer.flush()
        if control and not (ending_token or named or control in self._markers):
            self.dropped_controls.add(token_id)
        return text + control if (kept_stop or named) and control not in self._markers else text

    def _reason_for(self, ending: Ending, token_id: int) -> "pb.FinishReason.ValueType":
        if ending is Ending.LENGTH:
            return pb.FINISH_REASON_LENGTH
        named = token_id in self.parameters.stop_token_ids
        return pb.FINISH_REASON_STOP_TOKEN if named else pb.FINISH_REASON_END_TOKEN
