"""Compiles a request's grammars in a process that may die, before the worker itself does.

llguidance limits most of its work, but a long chain of references overflows its stack, and some
patterns take minutes.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS = 2  # of processor time, so that a busy machine refuses nothing more
LIMITS = LLParserLimits(verbose_errors=False)

_STACK_BYTES = 2 * 2**20  # well under that of the worker's threads
_MEMORY_BYTES = 128 * 2**20  # each generation will have a copy

Problem = tuple[int, str]  # which grammar, and what is wrong


class GrammarTrials:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self.first_problem = lru_cache(64)(self._ask)

    def _ask(self, grammars: tuple[str, ...]) -> Problem | None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
                self._process = subprocess.Popen(
                    command,
                    stdin=pipe,
                    stdout=pipe,
                    stderr=subprocess.DEVNULL,
                    text=True,
                    start_new_session=True,
                )
            process, begun = self._process, 0
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                print(json.dumps(grammars), file=process.stdin, flush=True)
            for begun, line in enumerate(process.stdout, 1):
                if problem := json.loads(line):
                    return begun - 1, problem
                if begun == len(grammars):
                    return None
            if (status := process.wait()) == -signal.SIGPROF:
                return begun, f"it takes more than {MAX_SECONDS} s to compile"
            if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
                return begun, "it is too large, or its references are chained too deeply"
            raise RuntimeError(f"the grammar compiler exited with status {status}")


def first_lines(problem: str) -> str:
    return " ".join(problem.removesuffix("<non-verbose/>").split())[:400]


def _answer_trials() -> None:
    """A line for each grammar, up to the first that has a problem. Ends with its parent."""
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # the signal ends this process
        for grammar in json.loads(line):
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # fails if nothing at all fits
            print(json.dumps(problem := first_lines(matcher.get_error())), flush=True)
            if problem:
                break
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_trials).start()
