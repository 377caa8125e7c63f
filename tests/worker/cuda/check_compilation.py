"""Every kernel compiles for each supported generation of cards, and fits its shared memory."""

import json
import os
import subprocess
import sys

import pytest

from harness.cluster import ROOT

pytest.importorskip("triton")
pytestmark = pytest.mark.triton

KERNELS = "embed rms_norm _multiply rotate_and_cache attend merge restrict draw score"


@pytest.mark.parametrize(("capability", "kib"), [(80, 163), (86, 99), (89, 99), (90, 227)])
def test_kernels_fit(capability, kib):
    command = [sys.executable, "-m", "tests.support.cuda.compile_kernels", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-3000:]
    shared = json.loads(done.stdout)
    assert set(shared) == set(KERNELS.split())
    assert 0 < max(shared.values()) <= kib * 1024, shared
