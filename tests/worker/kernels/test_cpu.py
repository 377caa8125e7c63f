"""The kernels on other processors, and their cache."""

import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest

from harness.cluster import ROOT
from tokenloom_worker.kernels.cpu.formats import halves
from tokenloom_worker.kernels.cpu.sampling.softmax import softmax_numerators
from tokenloom_worker.kernels.cpu.vector import LANES, floats_at, load, store

PROBE = """
import hashlib, os, torch
from harness.models.checkpoints import tiny_model, tuned
from tokenloom_worker.batch import Chunk
from tokenloom_worker.kernels.cpu import executor, jit, tiles
if os.environ.get("PROBE_WIDE_TILES"):
    tiles._ACCUMULATORS = 24
graph = tuned(tiny_model("qwen3", torch.bfloat16, head_dim=64), cache_dtype="float16")
chunks = [Chunk(range(n), 0, [n], True) for n in range(1, 9)]
logits = b"".join(graph.forward(batch).tobytes() for batch in [chunks, *zip(chunks)])
hits = jit.entry_point(executor._run_program).stats.cache_hits
print(hashlib.sha256(logits).hexdigest(), len(hits))
"""


def probe(**env):
    """A digest of some logits, and whether the kernels came from the cache."""
    done = subprocess.run(
        [sys.executable, "-c", PROBE],
        env=os.environ | env,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    digest, hits = done.stdout.split()
    return digest, hits != "0", done.stderr


@pytest.mark.slow
def test_kernels_compile_once_and_give_the_same_bits_in_other_register_shapes(tmp_path):
    probe()
    native, cached, _ = probe()
    assert cached

    if platform.machine() == "x86_64":
        # AVX-512's tiles in older instructions with no F16C, and a cache that cannot be written.
        (tmp_path / "file").touch()
        digest, cached, log = probe(
            NUMBA_CPU_NAME="x86-64",
            NUMBA_CPU_FEATURES="+avx,+fma",
            NUMBA_CACHE_DIR=str(tmp_path / "file"),
            PROBE_WIDE_TILES="1",
        )
        assert (digest, cached) == (native, False)
        assert "NUMBA_CACHE_DIR" in log


@pytest.mark.parametrize("has_instructions", [False, True])
def test_float16_is_converted_as_numpy_does(monkeypatch, has_instructions):
    if not has_instructions:
        monkeypatch.setattr(halves, "_has_instructions", lambda: False)

    @numba.extending.intrinsic
    def rounded(_, vector):
        def emit(context, builder, signature, args):
            return halves.emit_from_float16(builder, halves.emit_to_float16(builder, *args))

        return vector(vector), emit

    @numba.njit
    def round_in_place(values):
        start = floats_at(values.ctypes.data)
        for index in range(0, len(values), LANES):
            store(start, index, rounded(load(start, index)))

    # Every float16, and what lies at and around each point halfway to the next.
    bits = (np.arange(2**20, dtype=np.uint32) << 12)[:, None] + np.uint32([0, 1, 4095])
    values = bits.view(np.float32).ravel()
    with np.errstate(all="ignore"):
        expected = values.astype(np.float16).astype(np.float32)

    round_in_place(values)

    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 100_001])
def test_exponential_is_accurate(length):
    x = np.linspace(-86, 0, length, dtype=np.float32)

    np.testing.assert_allclose(softmax_numerators(x, 0, 1), np.exp(x.astype(float)), rtol=2e-7)


def test_exponential_at_its_ends():
    x = np.array([-np.inf, -1e30, -88, 0], np.float32)

    assert softmax_numerators(x, 0, 1).tolist() == [0, 0, 0, 1]
