"""What is asked of a server."""

import random
from dataclasses import dataclass

# Each is one token in the common vocabularies, so prompts are sized without a tokenizer.
WORDS = (
    "sun road house tree water stone bird town field wind door horse ship king fire night "
    "hill book table friend child school summer rain gold wall song bread glass star "
    "walked found built heard kept green cold long young dark and of in by from over"
)
# Invites a long answer, for servers that cannot be told to ignore the end token.
_CUE = "\nHere is my long tale. One day"
_CUE_TOKENS = 9

_EDIT = "Repeat the following text word for word, and fix its spelling mistakes."
_PASSAGE = """\
The library in our town opens at nine in the morning and closes at six in the evening. It stands \
between the post office and a small bakery, so the reading room often smells of fresh bread. Most \
visitors come to borrow books, but some only want a warm place to read the newspaper. Last spring \
the council decided to repair the roof, becuase rain had started to drip on the history shelves. \
The work took eleven weeks, and during that time the books were kept in the sports hall of the \
primary school. Volunteers packed them into numbered boxes and carried them across the square on \
two Saturdays. Nobody expected the children to take much notice, yet many of them began to spend \
their lunch break among the boxes. By the end of the term, the librarian had recieved more than \
eighty requests for new cards. When the building opened again, she moved the adventure stories to \
a seperate corner by the window and bought a red carpet for it. A retired bus driver now reads \
aloud there every Wednesday afternoon. He does all the voices himself, and he always stops at the \
most exciting moment, so that his listeners will definately return the following week. The council \
has promised to pay for longer opening hours next year, and the baker has offered to bring a tray \
of buns on the first evening."""


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    requests: int
    prompt_tokens: int  # after `shared_tokens`
    answer_tokens: int
    shared_tokens: int = 0
    passage: str | None = None  # to be corrected in a chat, where an answer ends by itself

    def fresh_prompts(self) -> list[str]:
        """A prompt to warm up with, then one for each request. No server has them in its cache."""
        count = 1 + self.requests
        if self.passage:
            numbers = random.choices(range(10**5, 10**6), k=count)
            return [f"Task {number}. {_EDIT}\n\n{self.passage}" for number in numbers]
        shared = _words(self.shared_tokens)
        cue = _CUE if self.prompt_tokens >= 2 * _CUE_TOKENS else ""
        own_words = self.prompt_tokens - (_CUE_TOKENS if cue else 0)
        return [" ".join(shared + _words(own_words)) + cue for _ in range(count)]


def _words(count: int) -> list[str]:
    return random.choices(WORDS.split(), k=count)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", streams=1, requests=3, prompt_tokens=41, answer_tokens=128),
        Workload("batch", streams=16, requests=32, prompt_tokens=73, answer_tokens=64),
        Workload(
            "prefix", streams=8, requests=16, prompt_tokens=33, answer_tokens=32, shared_tokens=1000
        ),
        Workload("saturate", streams=256, requests=1024, prompt_tokens=512, answer_tokens=256),
        Workload(
            "edit", streams=1, requests=3, prompt_tokens=320, answer_tokens=320, passage=_PASSAGE
        ),
    )
}
DEFAULT_WORKLOADS = ("single", "batch", "prefix")
