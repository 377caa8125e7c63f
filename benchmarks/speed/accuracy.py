"""Perplexity on Python's manual in each weight format, beside llama.cpp's on the same files."""

import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.section import CORES, Setup, Table
from harness.cluster import SMOLLM
from harness.engine import all_outputs
from harness.loads.perplexity import PYTHON_MANUAL
from harness.models.checkpoints import served
from tokenloom_worker.engine.outputs import Scored
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.loading.loaded import LoadedModel

QUANTIZE = {"16 bits": "none", "`--quantize int8`": "int8", "`--quantize int4`": "int4"}


def measure(setup: Setup) -> Table:
    windows, size = setup.sized((8, 512), smoke=(1, 32))
    table = []
    for title, how in QUANTIZE.items():
        mine = ours(served(SMOLLM, quantize=how), windows, size)
        table.append({"Weights": title, "tokenloom": f"{mine:.2f}", "llama.cpp": ""})
    file = setup.gguf("135M", "q4_0")
    mine, peers = ours(served(file), windows, size), theirs(setup, file, windows, size)
    row = {"Weights": "A Q4_0 file", "tokenloom": f"{mine:.2f}", "llama.cpp": f"{peers:.2f}"}
    return [*table, row]


def ours(model: LoadedModel, windows: int, size: int) -> float:
    """Of each window's second half, which is all that llama-perplexity scores."""
    ids, params = model.tokenizer.encode_prompt(PYTHON_MANUAL), SamplingParams(max_tokens=0)
    sequences = [
        Sequence(ids[start : start + size], params, credit=size, first_unscored=size // 2 + 1)
        for start in range(0, windows * size, size)
    ]
    logprobs = [
        score.logprob
        for outputs in all_outputs(model, sequences, step_tokens=96)
        for output in outputs
        if isinstance(output, Scored)
        for score in output.scores
    ]
    assert len(logprobs) == windows * (size // 2 - 1)
    return math.exp(-statistics.fmean(logprobs))


def theirs(setup: Setup, gguf: Path, windows: int, size: int) -> float:
    with tempfile.NamedTemporaryFile("w") as text:
        print(PYTHON_MANUAL, file=text, flush=True)
        command = [setup.program("llama-perplexity"), "-m", gguf, "-f", text.name, "-t", CORES]
        command += ["-c", size, "-b", size, "--chunks", windows]
        log = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT)
    return float(re.search(rb"Final estimate: PPL = ([\d.]+)", log)[1])
