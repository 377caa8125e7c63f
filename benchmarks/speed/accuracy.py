"""Perplexity on Python's manual in each weight format, beside llama.cpp's on the same files."""

import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.section import CORES, Setup, Table
from harness.cluster import SMOLLM
from harness.loads.perplexity import PYTHON_MANUAL, window_logprobs
from harness.models.checkpoints import served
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
    logprobs = window_logprobs(model, PYTHON_MANUAL, windows * size, size, size // 2 + 1)
    assert len(logprobs) == windows * (size // 2 - 1)
    return math.exp(-statistics.fmean(logprobs))


def theirs(setup: Setup, gguf: Path, windows: int, size: int) -> float:
    with tempfile.NamedTemporaryFile("w") as text:
        print(PYTHON_MANUAL, file=text, flush=True)
        command = [setup.program("llama-perplexity"), "-m", gguf, "-f", text.name, "-t", CORES]
        command += ["-c", size, "-b", size, "--chunks", windows]
        log = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT)
    return float(re.search(rb"Final estimate: PPL = ([\d.]+)", log)[1])
