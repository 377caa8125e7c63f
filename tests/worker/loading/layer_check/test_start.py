"""When a worker compares a checkpoint's layers with transformers, and what it then does."""

import json
import logging
import os
import re
import shutil
import signal

import numpy as np
import psutil
import pytest

from harness.cluster import TOKENLOOM, alive, eventually
from harness.models.checkpoints import (
    edit_weights,
    logits_after,
    save_checkpoint,
    served,
    tiny_model,
)
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.doctor import diagnose
from tokenloom_service.findings import Fault
from tokenloom_service.process import ServiceError
from tokenloom_worker import resources
from tokenloom_worker.kernels.cpu import jit
from tokenloom_worker.loading.layer_check import check
from tokenloom_worker.loading.layer_check.outcome import Outcome, Verdict
from tokenloom_worker.loading.layer_check.record import Record
from tokenloom_worker.models.families.gemma import gemma3
from tokenloom_worker.settings import WorkerSettings

GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# A family that gives the layers with full attention the RoPE of the others.
FAULTY_FAMILY = """
from tokenloom_worker.models.families.gemma import gemma3
right = gemma3.rope_of
gemma3.rope_of = lambda config, head_dim, kind: right(config, head_dim, "sliding_attention")
"""
COMPARING = "comparing some of its layers"


def large_enough():
    """For a worker to compare its layers."""
    return tiny_model("gemma3_text", intermediate_size=14_000, **GEMMA)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("layers") / "gemma", large_enough())


@pytest.fixture
def records(tmp_path, monkeypatch):
    """An empty folder for them, in a cache that has the compiled kernels."""
    (cache := tmp_path / "cache").mkdir()
    (kernels := jit._cache_folder()).mkdir(parents=True, exist_ok=True)
    (cache / kernels.name).symlink_to(kernels)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache))
    return cache / "layer-checks"


def inject(code, tmp_path, monkeypatch):
    """Every Python process that starts from now on runs it first."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def test_a_pass_is_remembered_for_those_weights_in_that_dtype(
    gemma, records, caplog, monkeypatch, tmp_path
):
    caplog.set_level(logging.INFO)
    assert served(gemma).backend.description == "the tuned decoder"
    assert COMPARING in caplog.text and "agrees with transformers in layers 2 and 3" in caplog.text

    caplog.clear()
    served(gemma)
    assert COMPARING not in caplog.text and f"remembered in {records}" in caplog.text

    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 2**28)
    retrained = shutil.copytree(gemma, tmp_path / "retrained")
    edit_weights(retrained, lambda weights: weights["model.norm.weight"].add_(1))
    for folder, dtype in ((gemma, "bfloat16"), (retrained, "auto"), (retrained, "auto")):
        caplog.clear()
        assert served(folder, dtype=dtype).backend.description == "the tuned decoder"
        assert COMPARING in caplog.text and "without a comparison" in caplog.text
        assert "0.25 GiB is available" in caplog.text


def test_a_comparison_that_takes_too_long_is_given_up(gemma, records, caplog, monkeypatch):
    monkeypatch.setattr(check, "_LIMIT_SECONDS", 0.01)

    assert served(gemma).backend.description == "the tuned decoder"
    assert "without a comparison with transformers: it took more than 0.01 s" in caplog.text


def test_a_comparison_that_is_killed_stops_no_start(gemma, records, tmp_path, caplog, monkeypatch):
    inject("import os; os.kill(os.getpid(), 9)", tmp_path, monkeypatch)

    assert served(gemma).backend.description == "the tuned decoder"
    assert "its process ended: it was killed (SIGKILL)" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [b"", b'{"verdict": "agr', b"\xff\xfe", b"[]", {"version": 2}, {"verdict": 1}, {"time": None}],
    ids=repr,
)
def test_a_damaged_record_is_no_record(records, damage):
    (record := Record("key")).write(passed := Outcome(Verdict.AGREES, "layer 1"))
    assert Record("key").read() == passed

    if isinstance(damage, dict):
        damage = json.dumps(json.loads(record.path.read_text()) | damage).encode()
    record.path.write_bytes(damage)

    assert Record("key").read() is None


def test_records_are_beside_the_kernels_in_an_images_volume(monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")

    assert str(Record("key").path) == "/cache/tokenloom/layer-checks/key.json"


def test_only_a_replica_that_was_waiting_takes_no_verdict_for_an_answer(records):
    waiting = Record("key")
    Record("key").write(unknown := Outcome(Verdict.UNKNOWN, "it took too long"))

    assert waiting.read() == unknown and Record("key").read() is None


def test_a_comparison_that_comes_to_nothing_replaces_no_verdict(records):
    Record("key").write(mismatch := Outcome(Verdict.DIFFERS, "layer 1"))
    Record("key").write(Outcome(Verdict.UNKNOWN, "the doctor was short of memory"))

    assert Record("key").read() == mismatch


def test_a_cache_that_cannot_be_written_stops_no_start(gemma, records, caplog, monkeypatch):
    records.write_text("a file, where the folder should be")
    monkeypatch.setattr(check, "_LIMIT_SECONDS", 0.01)

    assert served(gemma).backend.description == "the tuned decoder"
    assert "layers are compared at every start" in caplog.text


def test_a_missing_tensor_is_named_with_no_comparison(tmp_path, records):
    save_checkpoint(tmp_path, large_enough())
    edit_weights(tmp_path, lambda weights: weights.pop("model.layers.3.mlp.up_proj.weight"))

    with pytest.raises(ServiceError, match="no stored weights"):
        served(tmp_path)
    assert not records.exists()


@pytest.mark.slow
def test_an_adapter_is_quantised_after_its_base_is_compared(gemma, records, tmp_path, caplog):
    import peft

    base = large_enough()
    base.name_or_path = str(gemma)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(tmp_path / "adapter")
    caplog.set_level(logging.INFO)

    assert served(tmp_path / "adapter", quantize="int8").info.dtype == "int8"
    assert "agrees with transformers" in caplog.text


@pytest.mark.slow
def test_values_that_overflow_on_both_sides_are_the_checkpoints_fault(tmp_path, records):
    model = large_enough()
    for matrix in model.model.layers[3].mlp.parameters():
        matrix *= 1e20

    with pytest.raises(Fault, match="its weights are at fault"):
        served(save_checkpoint(tmp_path, model))


@pytest.mark.slow
def test_after_a_mismatch_replicas_answer_through_transformers(
    cluster, gemma, records, tmp_path, monkeypatch, capsys
):
    client = cluster.client()
    inject(FAULTY_FAMILY, tmp_path, monkeypatch)

    workers = cluster.workers(2, gemma, command=[*TOKENLOOM, "worker"])

    for worker in workers:
        assert re.search("differs from transformers in layer 3, .*Report this", worker.log)
        assert "on transformers" in worker.log
    assert sum("remembered in" not in worker.log for worker in workers) == 1
    ids, right = [1, 40, 41, 42, 43, 44], served(gemma, engine="tuned")
    answer = client.complete(ids, max_tokens=8, temperature=0, ignore_eos=True).result().token_ids
    for token_id in answer:
        assert token_id == np.argmax(logits_after(right, ids)[: right.info.vocab_size])
        ids.append(token_id)
    assert len(answer) == 8

    monkeypatch.setattr(gemma3, "rope_of", gemma3.rope_of)  # so that it is put back
    exec(FAULTY_FAMILY, {})
    refusal = "--quantize int8 needs the tuned decoder, which lacks agreement .* in layer 3, "
    with pytest.raises(Fault, match=f"{refusal}.*--engine tuned"):
        served(gemma, quantize="int8")
    assert served(gemma, engine="tuned").backend.description == "the tuned decoder"

    # The doctor takes no record's word, and replaces it.
    (path,) = records.glob("*.json")
    path.write_text(path.read_text().replace("differs", "agrees"))
    diagnose(WorkerSettings(model=str(gemma)), ConnectionSettings(), as_json=True)
    findings = json.loads(capsys.readouterr().out)["findings"]
    (layers,) = (finding for finding in findings if finding["check"] == "layers")
    assert layers["status"] == "warning" and "differs" in path.read_text()


@pytest.mark.slow
def test_the_comparison_ends_with_its_worker(cluster, gemma, records, tmp_path, monkeypatch):
    assert cluster.addresses
    endless = "import time, transformers\n"
    endless += "transformers.PreTrainedModel.from_pretrained = lambda *_, **__: time.sleep(999)"
    inject(endless, tmp_path, monkeypatch)
    worker = cluster.worker(gemma, command=[*TOKENLOOM, "worker"])
    worker.logged(COMPARING)
    (child,) = eventually(psutil.Process(worker.process.pid).children)

    worker.signal(signal.SIGTERM)

    worker.wait()
    eventually(lambda: not alive(child), 100)
    assert not list(records.glob("*.json"))
