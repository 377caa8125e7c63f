"""Turns runs into figures. The fields of `Result` are the JSON that `--json` prints."""

import itertools
import math
import statistics
from dataclasses import dataclass

from tokenloom_cli.bench.measure import Run
from tokenloom_cli.bench.replies import Answer
from tokenloom_cli.bench.workloads import Workload

_COUNTING_NOTES = {  # from the most exact way to the least
    "usage": None,
    "limit": "no usage was sent, so an answer that reached its limit counts as that many tokens",
    "events": "no usage was sent, so events were counted, and one may hold several tokens",
}


@dataclass(frozen=True)
class Result:
    workload: str
    url: str
    model: str
    streams: int
    requests: int
    prompt_tokens: int | None  # both token counts are means over the requests
    answer_tokens: float
    answer_tokens_asked: int
    tokens_per_second: float
    tokens_per_second_by_run: list[float]
    ratio: float | None  # to the last server's tokens per second
    first_token_ms: dict[str, float] | None
    gap_ms: dict[str, float] | None
    counted_from: str
    notes: list[str]


def median_rate(workload: Workload, runs: list[Run]) -> float:
    return statistics.median(_rate(workload, run) for run in runs)


def summarize(
    workload: Workload, url: str, model: str, runs: list[Run], baseline: float | None
) -> Result:
    answers = [answer for run in runs for answer in run.answers]
    counts, sources = zip(*(_count(workload, answer) for answer in answers), strict=True)
    counted_from = max(sources, key=list(_COUNTING_NOTES).index)
    prompts = [answer.prompt_tokens for answer in answers if answer.prompt_tokens]
    gaps = [b - a for answer in answers for a, b in itertools.pairwise(answer.arrivals)]
    rate = median_rate(workload, runs)
    notes = [_COUNTING_NOTES[counted_from], *_departures(workload, runs, counts)]
    return Result(
        workload=workload.name,
        url=url,
        model=model,
        streams=workload.streams,
        requests=workload.requests,
        prompt_tokens=round(statistics.mean(prompts)) if prompts else None,
        answer_tokens=round(statistics.fmean(counts), 1),
        answer_tokens_asked=workload.answer_tokens,
        tokens_per_second=round(rate, 2),
        tokens_per_second_by_run=[round(_rate(workload, run), 2) for run in runs],
        ratio=round(rate / baseline, 3) if baseline else None,
        first_token_ms=_percentiles_ms([a.arrivals[0] - a.sent_at for a in answers if a.arrivals]),
        gap_ms=_percentiles_ms(gaps),
        counted_from=counted_from,
        notes=[note for note in notes if note],
    )


def _count(workload: Workload, answer: Answer) -> tuple[int, str]:
    """An answer's tokens, and where that number comes from."""
    if answer.completion_tokens is not None:
        return answer.completion_tokens, "usage"
    if answer.finish_reason == "length":
        return workload.answer_tokens, "limit"
    return len(answer.arrivals), "events"


def _rate(workload: Workload, run: Run) -> float:
    return sum(_count(workload, answer)[0] for answer in run.answers) / run.seconds


def _departures(workload: Workload, runs: list[Run], counts: tuple[int, ...]) -> list[str]:
    """How the work that was done differs from the workload."""
    if workload.passage:
        return []
    notes = []
    if any(run.form.chat for run in runs):
        notes.append("plain completions were refused, so the prompts went as chat messages")
    if short := sum(count < workload.answer_tokens for count in counts):
        cause = "" if all(run.form.ignore_eos for run in runs) else " (ignore_eos was refused)"
        notes.append(f"{short} of {len(counts)} answers were shorter than asked{cause}")
    return notes


def _percentiles_ms(seconds: list[float]) -> dict[str, float] | None:
    """Uses the nearest rank, so each figure is a value that was measured."""
    if not seconds:
        return None
    ranked = sorted(seconds)
    return {
        f"p{p}": round(1000 * ranked[math.ceil(p * len(ranked) / 100) - 1], 2) for p in (50, 90, 99)
    }
