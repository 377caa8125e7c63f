"""Tries a request's grammars in a separate process, so that a bad one cannot kill the worker.

llguidance limits most of its work, but a long chain of references overflows its stack, and some
patterns take minutes. All times here are processor time, so load never causes a refusal.
"""

import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

LIMITS = LLParserLimits(verbose_errors=False)

_STACK_BYTES = 2 * 2**20  # well under the stack size of the worker's threads
_MEMORY_BYTES = 128 * 2**20  # each generation will have a copy of the compiled grammar
_REMEMBERED = 4096


class Verdict(NamedTuple):
    seconds: float
    problem: str = ""  # empty if the grammar compiled, or timed out
    timed_out: bool = False
    crashed: bool = False


class GrammarTrials:
    """Each calling thread has a compiler process of its own, so no trial waits for another."""

    def __init__(self) -> None:
        self._local = threading.local()
        self._lock = threading.Lock()
        self._verdicts: dict[bytes, Verdict] = {}

    def judge(self, grammar: str, max_seconds: float) -> Verdict:
        key = hashlib.sha256(grammar.encode()).digest()
        verdict = self._verdicts.get(key)
        if max_seconds > 0 and (not verdict or _may_yet_compile(verdict, max_seconds)):
            verdict = self._ask(grammar, max_seconds)
            with self._lock:
                self._verdicts[key] = verdict
                if len(self._verdicts) > _REMEMBERED:
                    del self._verdicts[next(iter(self._verdicts))]
        if not verdict or verdict.seconds > max_seconds:
            return Verdict(max(0, max_seconds), timed_out=True)
        return verdict

    def _ask(self, grammar: str, max_seconds: float) -> Verdict:
        process = self._process()
        assert process.stdin and process.stdout
        print(json.dumps([grammar, max_seconds]), file=process.stdin, flush=True)
        seconds, problem, status = json.loads(process.stdout.readline())
        if status == -signal.SIGPROF:
            return Verdict(max_seconds, timed_out=True)
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            problem = "it is too large, or its references are chained too deeply"
            return Verdict(0, problem, crashed=True)
        if status:
            # The child may have died before this trial. This trial's answer is then still to come,
            # and must not be taken for the next trial's answer.
            process.stdin.close()
            self._local.process = None
            raise RuntimeError(f"the grammar compiler exited with status {status}")
        return Verdict(seconds, problem)

    def _process(self) -> "subprocess.Popen[str]":
        process: subprocess.Popen[str] | None = getattr(self._local, "process", None)
        if process is None or process.poll() is not None:
            process = self._local.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,
            )
        return process


def shorten_error(problem: str) -> str:
    return " ".join(problem.removesuffix("<non-verbose/>").split())[:400]


def _may_yet_compile(verdict: Verdict, max_seconds: float) -> bool:
    return verdict.timed_out and verdict.seconds < max_seconds


def _answer_trials() -> None:
    """Reads a line and writes a line for each grammar, until the worker ends."""
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        grammar, max_seconds = json.loads(line)
        started = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # the signal ends this process
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # fails if nothing at all fits
        signal.setitimer(signal.ITIMER_PROF, 0)
        answer = time.process_time() - started, shorten_error(matcher.get_error()), 0
        print(json.dumps(answer), flush=True)


def _keep_answering() -> None:
    """Reports each child's death, and forks a new child. A fork is quicker than a fresh start."""
    while child := os.fork():
        if not (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            return
        print(json.dumps([0, "", status]), flush=True)
    threading.Thread(target=_answer_trials).start()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    _keep_answering()
