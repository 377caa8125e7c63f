"""What the gateway keeps of an answer until it is written, and the limits on that."""

from array import array
from collections.abc import Iterable, Iterator

from tokenloom.internal.deltas import JoinedText
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.v1.generate_pb2 import Accepted, Delta, Logprob, LogprobOptions

MAX_REPLY_BYTES = 100 * 2**20
MAX_LOGPROBS = 2**22
MAX_ECHO_CHARS = 2**25


class ReplyBudget:
    """Shared by a reply's choices."""

    def __init__(self) -> None:
        self._bytes = 0

    def spend(self, size_bytes: int) -> None:
        self._bytes += size_bytes
        if self._bytes > MAX_REPLY_BYTES:
            problem = f"made the reply larger than the limit of {MAX_REPLY_BYTES} bytes: stream it"
            raise invalid("max_tokens", problem, Reason.REPLY_TOO_LARGE)


def check_echo(characters: int) -> None:
    if characters > MAX_ECHO_CHARS:
        problem = f"would repeat more than the limit of {MAX_ECHO_CHARS} characters in all choices"
        raise invalid("echo", problem, Reason.REPLY_TOO_LARGE)


def check_logprobs(
    wanted: LogprobOptions, prompts: Iterable[Accepted], n: int, streamed: bool
) -> None:
    """Refuses a reply that is sure to be too large.

    A stream's generated tokens wait for its reader, so they do not count. A prompt's logprobs come
    all at once, so they do.
    """
    tokens = sum(
        wanted.prompt * len(accepted.prompt_token_ids) + (0 if streamed else _fewest(accepted))
        for accepted in prompts
    )
    if (count := n * tokens * (wanted.top + 1)) > MAX_LOGPROBS:
        problem = (
            f"would put {count} log-probabilities in the reply, and the limit is {MAX_LOGPROBS}: "
            f"{n * tokens} tokens in all choices, with {wanted.top + 1} each"
        )
        raise invalid("logprobs", problem, Reason.REPLY_TOO_LARGE)


def _fewest(accepted: Accepted) -> int:
    given = accepted.parameters
    endless = given.ignore_eos and not (given.stop or given.stop_token_ids)
    return given.max_tokens if endless else given.min_tokens


class PackedDeltas:
    """Deltas in their wire form, which is several times smaller than the parsed one."""

    def __init__(self, budget: ReplyBudget | None = None) -> None:
        self._budget = budget
        self._bytes = bytearray()
        self._sizes = array("I")

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[Delta]:
        start = 0
        for size in self._sizes:
            yield Delta.FromString(bytes(self._bytes[start : start + size]))
            start += size

    def add(self, delta: Delta) -> None:
        packed = delta.SerializeToString()
        if self._budget:
            self._budget.spend(len(packed) + self._sizes.itemsize)
        self._bytes += packed
        self._sizes.append(len(packed))

    def logprobs(self) -> Iterator[Logprob]:
        for delta in self:
            yield from delta.logprobs or ()

    def token_ids(self) -> Iterator[int]:
        for delta in self:
            yield from delta.token_ids


class Unkept:
    """Keeps no deltas, so a generation's Result holds only how the generation ended."""

    def add(self, delta: Delta) -> None:
        pass

    def whole(self) -> Delta:
        return Delta()


class Recording(Unkept):
    """One choice of a reply that is not streamed."""

    def __init__(self, budget: ReplyBudget, keeps_deltas: bool) -> None:
        self.text = JoinedText()
        self.deltas, self.prompt_deltas = PackedDeltas(budget), PackedDeltas(budget)
        self._budget = budget
        self._keeps_deltas = keeps_deltas

    def add(self, delta: Delta) -> None:
        if not self._keeps_deltas:
            self._budget.spend(delta.ByteSize())
        elif delta.prompt_logprobs:
            self.prompt_deltas.add(delta)
        else:
            self._budget.spend(len(delta.text) + len(delta.reasoning))  # they are kept twice
            self.deltas.add(delta)
        self.text.add(delta)

    def prompt_logprobs(self) -> Iterator[Logprob]:
        for delta in self.prompt_deltas:
            yield from delta.prompt_logprobs
