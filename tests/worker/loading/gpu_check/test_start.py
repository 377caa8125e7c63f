"""What a worker on a GPU does after each outcome of the check. Faults go into its process."""

import json
import logging
import os
import re
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import transformers

pytest.importorskip("triton")

import triton

from harness.cluster import alive, eventually
from harness.models.checkpoints import (
    logits_after,
    save_adapter,
    save_checkpoint,
    served,
    tiny_model,
)
from tests.support.cuda.pretend_gpu import add_interpreted_card
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.doctor import diagnose
from tokenloom_service.findings import Fault
from tokenloom_worker import resources, settings
from tokenloom_worker.loading.gpu_check import check
from tokenloom_worker.loading.gpu_check.trial import Trial
from tokenloom_worker.settings import WorkerSettings

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the card is the interpreter"),
]

IDS, TUNED, CHECKING = [1, 40, 41, 42], "the tuned decoder for GPUs", "compiling the GPU kernels"
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 30}
SHORT_PARTS = "from tokenloom_worker.kernels.cuda import attention; attention.SPLIT = 64\n"
STAGE = "from tokenloom_worker.loading.layer_check import process; process.begin('trying')\n"
SEGFAULT = STAGE + "import os, sys; print('a last word', file=sys.stderr); os.kill(os.getpid(), 11)"
PASS = 'import os; print(\'{"verdict": "agrees", "detail": ""}\', flush=True); os._exit(0)'
STALE_REPLAY = """
from tokenloom_worker.kernels.cuda.device import Device
Device.capture = lambda self, launch: lambda: None
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = tiny_model("mistral", torch.float16, sliding_window=200, **SMALL)
    return save_checkpoint(tmp_path_factory.mktemp("gpu") / "small", model)


@pytest.fixture
def inject(monkeypatch, tmp_path, caplog):
    """Gives a card, with nothing remembered. The check's process runs the injected code first."""
    add_interpreted_card(monkeypatch)
    monkeypatch.setattr(settings, "_GPU_PREFILL_TOKENS", 15)
    monkeypatch.setattr(settings, "GPU_MAX_RUNNING", 1)
    monkeypatch.setattr("tokenloom_worker.loading.layer_check.record._folder", lambda: tmp_path)
    (site := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    caplog.set_level(logging.INFO)

    def write(code):
        for old in site.glob("__pycache__/*"):
            old.unlink()
        (site / "sitecustomize.py").write_text(code)

    return write


def on_the_card(folder, **options):
    return served(folder, device="auto", max_model_len=8, **options)


def assert_transformers_serves(folder):
    model = on_the_card(folder)
    assert model.on_gpu and model.backend.description.startswith("transformers, batched")
    assert model.backend.description.endswith("lacks GPU kernels that pass their check")
    return model


@pytest.mark.slow
def test_kernels_that_pass_serve_and_are_not_checked_again(small, inject, caplog):
    inject(SHORT_PARTS)
    assert on_the_card(small).backend.description == TUNED
    assert CHECKING in caplog.text and "agree with transformers" in caplog.text

    caplog.clear()
    inject(SEGFAULT)
    assert on_the_card(small).backend.description == TUNED
    assert CHECKING not in caplog.text and "remembered in" in caplog.text


@pytest.mark.slow
def test_after_a_mismatch_transformers_serves_on_the_card(small, inject, caplog):
    inject(SHORT_PARTS + STALE_REPLAY)

    assert_transformers_serves(small)

    assert re.search("they differ from transformers: in a step of 16 .*Report it", caplog.text)


def test_after_a_crash_transformers_serves_and_the_next_start_tries_again(small, inject, caplog):
    inject(SEGFAULT)

    model = assert_transformers_serves(small)

    assert re.search(r"while trying, .*Segmentation fault \(a last word\)", caplog.text)
    expected = tiny_model("mistral", torch.float16, sliding_window=200, **SMALL)(
        torch.tensor([IDS])
    )
    np.testing.assert_allclose(logits_after(model, IDS), expected.logits[0, -1], atol=0.02)
    inject(PASS)
    assert not check.check_kernels(trial_of(small)).lack


def trial_of(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return Trial(config, torch.device("cpu"), torch.float16, 16, False, config.vocab_size)


@pytest.mark.slow
def test_a_hang_is_ended_with_all_that_it_started(small, inject, caplog, monkeypatch, tmp_path):
    started = f"open({str(tmp_path / 'pid')!r}, 'w').write(str(Popen(['sleep', '60']).pid))\n"
    inject(f"from subprocess import Popen\n{started}{STAGE}import time; time.sleep(60)")
    monkeypatch.setattr(check, "_LIMIT_SECONDS", 2)

    assert_transformers_serves(small)

    assert "it took more than 2 s" in caplog.text
    pid = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(pid) or not alive(psutil.Process(pid)))


def test_a_fault_of_the_machine_gets_its_own_remedy(small, inject):
    inject(STAGE + "import os; process.answer(lambda: os.write(os.open('/dev/full', 1), b'x'))")

    finding, lack = check.check_kernels(trial_of(small))

    assert lack and re.search("while trying, it failed: .*No space left", finding.message)
    assert finding.remedy.startswith("Make room")


@pytest.mark.parametrize("option", ["quantize=int8", "tensor_parallel=2"])
def test_what_transformers_cannot_do_is_refused_before_any_weight_is_read(
    tiny_checkpoint, inject, option, monkeypatch
):
    name, value = option.split("=")
    inject(SEGFAULT)
    monkeypatch.setattr("tokenloom_worker.checkpoint.files.WeightFiles.survey", None)

    with pytest.raises(Fault, match=f"Segmentation fault.* {value} needs the tuned decoder"):
        on_the_card(tiny_checkpoint, **{name: int(value) if value.isdigit() else value})


@pytest.mark.slow
def test_a_chosen_engine_is_not_checked(small, inject, caplog):
    inject(SEGFAULT)

    assert on_the_card(small, engine="tuned").backend.description == TUNED
    assert on_the_card(small, engine="transformers").backend.description.endswith("--engine says")
    assert CHECKING not in caplog.text


def test_a_pass_holds_only_for_that_card_those_versions_and_those_shapes(
    small, inject, monkeypatch
):
    def is_remembered(trial):
        return not check.check_kernels(trial).lack

    inject(PASS)
    check.check_kernels(trial := trial_of(small))
    inject("import os; os._exit(1)")
    deeper, wider = (
        tiny_model("mistral", sliding_window=200, **SMALL | size).config
        for size in ({"num_hidden_layers": 3}, {"intermediate_size": 40})
    )

    assert is_remembered(trial) and is_remembered(replace(trial, config=deeper))
    for change in ({"config": wider}, {"int8": True}, {"dtype": torch.bfloat16}):
        assert not is_remembered(replace(trial, **change))
    with monkeypatch.context() as upgraded:
        upgraded.setattr(triton, "__version__", "9.0")
        assert not is_remembered(trial)
    monkeypatch.setattr(check, "_describe_setting", lambda _: "another card")
    assert not is_remembered(trial)


def test_the_doctor_checks_afresh_and_a_failure_replaces_the_pass(small, inject, capsys):
    inject(PASS)
    check.check_kernels(trial_of(small))
    inject(SEGFAULT)
    assert not check.check_kernels(trial_of(small)).lack

    diagnose(WorkerSettings(model=str(small), device="auto"), ConnectionSettings(), as_json=True)

    findings = {f["check"]: f for f in json.loads(capsys.readouterr().out)["findings"]}
    assert findings[check.CHECK]["status"] == "warning" and findings["agreement"]["status"] == "ok"
    assert check.check_kernels(trial_of(small)).lack


def test_a_model_that_fits_only_the_card_is_served_and_examined(
    small, inject, monkeypatch, tmp_path, capsys
):
    adapter, _ = save_adapter(tmp_path)
    inject(SEGFAULT)
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 1000)

    assert_transformers_serves(small)
    assert on_the_card(adapter).backend.description.endswith("the memory to merge an adapter")
    worker = WorkerSettings(model=str(small), device="auto")
    assert diagnose(worker, ConnectionSettings(), as_json=False)
    assert "not compared with plain transformers" in capsys.readouterr().out
