"""Perplexity of a served model on real text."""

import math
from pydoc_data.topics import topics

from harness.engine import all_outputs
from tokenloom_worker.engine.outputs import Scored
from tokenloom_worker.engine.sequence import SamplingParams, Sequence

PYTHON_MANUAL = " ".join(" ".join(topics[t] for t in ("types", "execmodel", "try")).split())
WINDOW = 512


def perplexity(model, text, tokens):
    logprobs = window_logprobs(model, text, tokens)
    return math.exp(-sum(logprobs) / len(logprobs))


def window_logprobs(model, text, tokens, window=WINDOW, first_scored=1):
    """Of the text's first `tokens`, read in separate windows."""
    ids = model.tokenizer.encode_prompt(text)[:tokens]
    assert len(ids) == tokens
    params = SamplingParams(max_tokens=0)
    sequences = [
        Sequence(ids[i : i + window], params, credit=window, first_unscored=first_scored)
        for i in range(0, tokens, window)
    ]
    return [
        score.logprob
        for outputs in all_outputs(model, sequences, step_tokens=96)
        for output in outputs
        if isinstance(output, Scored)
        for score in output.scores
    ]
