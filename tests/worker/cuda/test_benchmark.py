"""`python -m benchmarks.gpu`, which has to work at the first try on a borrowed card."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu.__main__ import NEEDED
from benchmarks.gpu.runner import DEADLINES, run_parts
from harness.cluster import ROOT, alive, eventually

pytest.importorskip("triton")

from benchmarks.gpu.sizes import ON_A_CARD
from benchmarks.gpu.speed import bytes_for_a_step
from tokenloom_worker.settings import WorkerSettings

NOT_FOR_A_WORKER = {"fastapi", "httptools", "uvicorn", "prompt-toolkit"}


def modules_that_a_worker_lacks():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, has = [(line, "") for line in [*project["dependencies"], "triton"]], set()
    while wanted:
        line, extra = wanted.pop()
        need = Requirement(line)
        name = canonicalize_name(need.name)
        if name in NOT_FOR_A_WORKER or (need.marker and not need.marker.evaluate({"extra": extra})):
            continue
        for own in {"", *need.extras}:
            if (name, own) not in has:
                has.add((name, own))
                wanted += [(line, own) for line in metadata.requires(name) or ()]
    names = {"tokenloom", *(name for name, _ in has)}
    return [
        module
        for module, packages in metadata.packages_distributions().items()
        if names.isdisjoint(map(canonicalize_name, packages))
    ]


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.timeout(900)
def test_it_runs_to_the_end_in_the_interpreter_with_only_a_workers_packages(tmp_path):
    lacking = modules_that_a_worker_lacks()
    assert {"fastapi", "openai", "pytest", "uvicorn"} <= set(lacking)
    assert set(NEEDED).isdisjoint(lacking)
    # Every process of the command reads this file, and can then import none of them.
    (tmp_path / "sitecustomize.py").write_text(
        f"import gc, sys\ngc.set_threshold(50_000)  # which saves a second of imports\n"
        f"sys.modules.update(dict.fromkeys(set({lacking}) - set(sys.modules)))"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "benchmarks.gpu", tmp_path / "model"]

    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"(?m)^(.+): passed", done.stdout) == list(DEADLINES)
    assert "agree with transformers" in done.stdout and "with the same tokens" in done.stdout
    assert len(re.findall(r"tokens/s, \d+% of the memory bound", done.stdout)) == 3
    assert (tmp_path / "model/model.safetensors").exists()


def test_a_part_that_fails_crashes_or_hangs_stops_no_other_and_leaves_no_process(capfd):
    scripts = {
        "fails": "sleep 100 & echo child $!; exit 1",
        "crashes": "kill -KILL $$",
        "hangs": "exec sleep 100",
        "works": "echo a result",
    }
    commands = {name: ["sh", "-c", script] for name, script in scripts.items()}

    failed = run_parts(commands, dict.fromkeys(scripts, 100) | {"hangs": 0})

    printed = capfd.readouterr().out
    assert failed == ["fails", "crashes", "hangs"]
    assert re.search(r"(?s)SIGKILL.*out of time.*a result\nworks: passed", printed)
    child = int(re.search(r"child (\d+)", printed)[1])
    eventually(lambda: not any(alive(p) for p in psutil.process_iter() if p.pid == child))


def test_a_card_gets_llama_3_8b_in_a_workers_steps_within_8_minutes():
    single, saturating, *_ = ON_A_CARD.loads
    limits = WorkerSettings(model="any").batch_limits(on_gpu=True)

    assert (saturating.streams, ON_A_CARD.step_tokens) == limits
    assert bytes_for_a_step(ON_A_CARD.config(), single, 2) == pytest.approx(15.03e9, rel=0.001)
    assert max(DEADLINES.values()) < 8 * 60
