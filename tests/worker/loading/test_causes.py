"""Only a fault in a checkpoint is blamed on the checkpoint."""

import errno
import os

import pytest
import safetensors
import torch
import transformers

from harness.models.checkpoints import save_checkpoint, served, tiny_model
from tokenloom_service.findings import CHECKPOINT, SETUP, Fault
from tokenloom_worker.doctor.examine import examine
from tokenloom_worker.loading.tokenizing import text
from tokenloom_worker.models import decoder
from tokenloom_worker.models.weights import DecoderWeights
from tokenloom_worker.settings import WorkerSettings


def allocate_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def wrapping(*_, **__):
    try:
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    except OSError as error:
        raise ValueError("Unable to load it. Is the file corrupted?") from error


FAILURES = {
    "out of memory": allocate_too_much,
    "a disk or a network mount failed": wrapping,
    "too many files": raising(Exception("Too many open files (os error 24)")),  # as Rust says it
    "a download failed": raising(ConnectionResetError()),
}
PLACES = {
    "headers": (safetensors, "safe_open", "auto"),
    "tokenizer": (transformers.AutoTokenizer, "from_pretrained", "auto"),
    "template": (text, "ChatFormat", "auto"),
    "decoder": (decoder, "record", "auto"),
    "weights": (transformers.LlamaForCausalLM, "from_pretrained", "transformers"),
    "trial": (transformers.LlamaModel, "forward", "transformers"),
}


def faults_of(folder, **settings):
    """The worker's, and the doctor's."""
    with pytest.raises(Fault) as refusal:
        served(folder, **settings)
    *_, last = examine(WorkerSettings(model=str(folder), device="cpu", **settings))
    return refusal.value.finding, last


@pytest.mark.parametrize("cause", FAILURES)
@pytest.mark.parametrize("place", PLACES)
def test_what_the_machine_lacks_is_named_wherever_it_strikes(
    tiny_checkpoint, monkeypatch, place, cause
):
    owner, name, engine = PLACES[place]
    monkeypatch.setattr(owner, name, FAILURES[cause])

    for fault in faults_of(tiny_checkpoint, engine=engine):
        assert fault.blame == SETUP and fault.message.startswith(cause)


def test_memory_that_runs_out_in_a_conversion_is_named(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, tiny_model("mixtral"))  # its experts are stacked as they are read
    monkeypatch.setattr(torch, "stack", allocate_too_much)

    *_, fault = examine(WorkerSettings(model=str(tmp_path), device="cpu", engine="transformers"))

    assert fault.blame == SETUP and fault.message.startswith("out of memory")
    assert "experts" in fault.message


@pytest.mark.parametrize(
    ("owner", "name"), [(text, "Tokenizer"), (DecoderWeights, "findings"), (decoder, "record")]
)
def test_a_bug_is_called_a_bug(tiny_checkpoint, monkeypatch, caplog, owner, name):
    monkeypatch.setattr(owner, name, None)

    for fault in faults_of(tiny_checkpoint):
        assert fault.blame == SETUP and "a bug in tokenloom" in fault.remedy
    assert "Traceback" in caplog.text


def test_the_doctor_finds_a_config_that_transformers_cannot_run(tmp_path):
    save_checkpoint(tmp_path, tiny_model(num_key_value_heads=4))  # does not divide the 6 heads

    worker, doctor = faults_of(tmp_path, engine="transformers")

    assert "tokenloom doctor" in worker.remedy and doctor.blame == CHECKPOINT
